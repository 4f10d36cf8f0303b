import itertools
import math
import random

import pytest

from qarl.errors import QarlError
from qarl.evaluate.accuracy import pass_at_k, summarize


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(right):
    for k in range(1, 7):
        subsets = list(itertools.combinations([True] * right + [False] * (6 - right), k))
        assert pass_at_k(6, right, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_summary_has_powers_of_two_and_the_sample_count():
    summary = summarize([[1.0, 0, 0, 0.5, math.nan, False], [False] * 6])
    assert summary.accuracy == pytest.approx(1 / 12)
    assert summary.pass_at == pytest.approx({1: 1 / 12, 2: 2 / 12, 4: 4 / 12, 6: 0.5})


@pytest.mark.parametrize(("right", "interval"), [(0, (0, 0.2775)), (5, (0.2366, 0.7634)), (10, (0.7225, 1))])
@pytest.mark.parametrize("copies", [1, 16])
def test_identical_samples_give_wilsons_interval_over_problems(right, interval, copies):
    summary = summarize([[index < right] * copies for index in range(10)])
    assert summary.interval == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.2), (0.3, 2), (5, 5)])
def test_the_interval_covers_the_truth_when_problems_differ_in_difficulty(a, b):
    rng = random.Random(0)
    covered = 0
    for _ in range(400):
        chances = [rng.betavariate(a, b) for _ in range(30)]
        low, high = summarize([[rng.random() < chance for _ in range(8)] for chance in chances]).interval
        covered += low <= a / (a + b) <= high
    assert 0.92 <= covered / 400 <= 0.99


@pytest.mark.parametrize("correct", [[], [[]]])
def test_nothing_to_score_is_refused(correct):
    with pytest.raises(QarlError, match="nothing to score"):
        summarize(correct)
