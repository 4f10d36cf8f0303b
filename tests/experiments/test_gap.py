import json
import sys
from dataclasses import replace

import pytest

from experiments import analysis, jobs
from experiments.gap import __main__ as headline
from experiments.gap import model, protocol, real_task, runs, task


def test_no_problem_is_in_two_parts():
    prompts = [problem["prompt"] for part in task.SIZES for problem in task.problems(part)]
    assert len(set(prompts)) == len(prompts) == sum(task.SIZES.values())


def test_every_demonstration_is_right_and_of_the_stated_length():
    for problem, row in zip(task.problems("warm-up")[:50], task.demonstrations(30), strict=False):
        assert task.is_right(row["completion"], problem["answer"], 30)
        assert len(row["completion"].split()) + 1 == task.response_length(30)
        assert int(row["completion"][-1]) == sum(map(int, row["prompt"].split())) % 10


@pytest.mark.parametrize(
    "wrong",
    ["1 2 3 4 5 6 7 8 so so so 7", "1 2 3 4 5 6 0 8 so so so 8", "1 2 3 4 5 6 7 8 so so 8", "1 2 3 4 5 6 7 8 so so so"],
)
def test_a_wrong_sum_or_a_short_or_unfinished_response_earns_nothing(wrong):
    assert task.is_right("1 2 3 4 5 6 7 8 so so so 8", "1 2 3 4 5 6 7 8", 4)
    assert not task.is_right(wrong, "1 2 3 4 5 6 7 8", 4)


def test_the_real_task_pays_only_a_first_result_that_is_right_in_a_long_response():
    texts = ["3 + 4 = 7. So", "3 + 4 = 7. So", "3 + 4 = 71", "3 + 4 = 8 = 7", "7"]
    ids = [[0] * length for length in (30, 29, 30, 30, 30)]
    assert real_task.long_and_right(texts, ids, ["7"] * 5) == [1, 0, 0, 0, 0]


def test_the_rate_is_chosen_by_validation_and_not_by_test(empty):
    study = protocol.HEADLINE
    scores = [{"validation": 0.5, "test": 0.9}, {"validation": 0.6, "test": 0.1}, {"validation": 0.2, "test": 0.9}]
    finished = [(run.name, score.copy) for run, score in zip(study.search("tis"), scores, strict=True)]
    jobs.work_through(lambda: finished[:2])
    assert study.runs("tis") == []
    jobs.work_through(lambda: finished)
    assert [(run.lr, run.seed) for run in study.runs("tis")] == [(protocol.RATES[1], seed) for seed in range(5)]
    assert study.results("tis") == []


def test_runs_share_a_name_only_if_they_are_the_same():
    by_name = {}
    for study in protocol.STUDIES.values():
        for run in study.all_runs():
            effective = replace(run, setting=replace(run.setting, quantization=run.quantization))
            assert by_name.setdefault(run.name, effective) == effective


def test_an_interval_is_students():
    assert analysis.mean_and_margin([1, 2, 3]) == pytest.approx((2, 2.484), abs=1e-3)
    assert analysis.mean_and_margin([1, 2, 3, 4, 5]) == pytest.approx((3, 1.963), abs=1e-3)


def test_a_dip_is_no_collapse():
    assert analysis.start_of_collapse([0.5, 0.8, 0.3, 0.8, 0.75]) is None
    assert analysis.start_of_collapse([0.5, 0.8, 0.6, 0.6]) is None
    assert analysis.start_of_collapse([0.5, 0.8, 0.3, 0.75, 0.6, 0.1]) == 4


def test_the_committed_aligned_runs_are_exact_and_the_others_are_not():
    for study in protocol.STUDIES.values():
        for run in study.all_runs():
            is_aligned = protocol.ARMS[run.arm].get("learner") != "bf16"
            assert (jobs.result(run.name)["largest_mismatch"] == 0) == is_aligned, run.name


@pytest.mark.slow
def test_the_headline_has_its_gap_on_a_new_seed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(model, "WORK", tmp_path)
    monkeypatch.setattr(sys, "argv", ["gap", "--headline", "--seed", "11"])
    headline.main()
    accuracies = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert accuracies["aligned"] - accuracies["uncorrected"] >= 0.15


def test_a_curve_skips_the_steps_that_measured_nothing():
    assert runs.block_means([1.0, None, 3.0, None, None, *[None] * 5]) == [2.0, None]
