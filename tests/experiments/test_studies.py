import fcntl
import math
import re

import pytest
import torch

import qarl
from experiments import analysis, band, comparison, jobs, measure, tables, word_problems


def finish(results):
    jobs.work_through(lambda: [(name, values.copy) for name, values in results.items()])


def test_a_job_that_failed_runs_again_and_a_finished_one_does_not(empty):
    calls = []

    def job(name):
        calls.append(name)
        if calls == ["a", "b"]:
            raise KeyboardInterrupt
        return {"calls": len(calls)}

    def plan():
        return [("s/a", lambda: job("a")), ("s/b", lambda: job("b"))]

    with pytest.raises(KeyboardInterrupt):
        jobs.work_through(plan)
    jobs.work_through(plan)
    assert calls == ["a", "b", "b"]
    assert (jobs.result("s/a"), jobs.result("s/b")) == ({"calls": 1}, {"calls": 3})


def test_a_job_that_another_process_holds_is_left_to_it(empty):
    jobs.WORK.mkdir()
    with (jobs.WORK / "a.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        finish({"a": {}, "b": {}})
    assert (jobs.result("a"), jobs.result("b")) == (None, {})


def test_an_arm_is_tested_only_once_its_search_is_over_and_at_the_best_rate(empty):
    def search(accuracies):
        names = [comparison.search_name("rollout-tis", rate) for rate in comparison.RATES]
        finish({name: {"validation": {"accuracy": each}} for name, each in zip(names, accuracies, strict=False)})
        return [job.args for name, job in comparison.plan() if "seed" in name]

    assert search([0.1, 0.3]) == []
    assert search([0.1, 0.3, 0.2]) == [("rollout-tis", comparison.RATES[1], seed) for seed in (0, 1, 2)]


def test_no_pair_of_numbers_is_in_two_of_training_validation_and_test():
    rows = measure.problems("arithmetic:train")
    parts = [*comparison.split(rows), measure.problems("arithmetic:test")]
    questions = [[re.fullmatch(r"What is (\d+) (.) (\d+)\?", row["prompt"]).groups() for row in part] for part in parts]
    pairs = [{(sign, frozenset([x, y])) for x, sign, y in part} for part in questions]
    assert len(set.union(*pairs)) == sum(map(len, pairs))
    assert (len(parts[0]) + len(parts[1]), len(pairs[1])) == (len(rows), comparison.VALIDATION_PAIRS)


@pytest.mark.parametrize("width", [1, 200])
def test_the_share_dropped_is_what_the_loss_drops(width):
    ratios = torch.randn(200, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 6e-4 * width
    new = ratios.repeat(2)[:, None]
    old, advantages = torch.zeros_like(new), torch.tensor([1.0, -1.0]).repeat_interleave(200)
    bounds = {name: width * bound for name, bound in band.PAPER.items()} if width > 1 else {}
    _, metrics = qarl.tbpo_loss(new, old, old, advantages, old == 0, **bounds)
    assert 0.2 < band.dropped(ratios.tolist(), width) == pytest.approx(metrics["band/dropped"])


def test_a_gain_is_as_uncertain_as_the_problems_that_changed():
    assert analysis.paired_gain("0101", "0101") == (0, 0)
    gain, half = analysis.paired_gain("0001", "1110")
    assert (gain, half) == pytest.approx((0.5, 1.96 * 1 / math.sqrt(4)), rel=1e-4)


def test_the_lenient_grader_takes_any_whole_number_of_a_response():
    assert all(word_problems.mentions("It is 1,200.50 or 7. Then 3", answer) for answer in ("1200.5", "7", "3"))
    assert not any(word_problems.mentions("It is 1,200.50 or 17", answer) for answer in ("200", "50", "7", "1"))


def test_the_tables_of_the_docs_are_those_of_the_committed_results():
    page = tables.PAGE.read_text()
    assert tables.filled(re.sub(r"(<!-- table.*\n\n)(\|.*\n)+", r"\1", page)) == page, (
        "run: python -m experiments.run tables"
    )


@pytest.mark.parametrize("name", tables.TABLES)
def test_the_committed_results_fill_every_table(name):
    table = tables.markdown(name)
    assert len(table.splitlines()) > 2 and tables.MISSING not in table
