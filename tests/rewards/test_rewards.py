import asyncio
import functools
import math
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest

from qarl.errors import QarlError
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.rewards.settings import RewardSettings

EXAMPLES = Path(__file__).parents[2] / "examples"
SUM = Problem("What is 12 + 7?", "19", {"level": 3})
NAN = pytest.approx(math.nan, nan_ok=True)


def rollouts(*texts):
    return [Rollout([0], list(range(len(text))), None, text, True) for text in texts]


def rewarder(reward, **settings):
    return Rewarder(RewardSettings.parse({"reward": reward, "reward_workers": 1} | settings))


def score(reward, *texts, problem=SUM, limit=None, **settings):
    with rewarder(reward, **settings) as rewards:
        return rewards.collect([rewards.submit([problem] * len(texts), rollouts(*texts), limit)])


def test_responses_without_an_answer_are_wrong_and_counted_apart():
    result = score("math", "19", "20", "No idea.", "\\boxed{\\sqrt{361}}")
    assert result.total == [1, 0, 0, 1]
    assert result.correct == [True, False, False, True]
    assert result.metrics == {
        "reward/mean": 0.5,
        "reward/math": 0.5,
        "reward/no_answer": 1,
        "reward/failures": 0,
        "reward/timeouts": 0,
        "reward/none": 0,
    }


def test_a_tower_of_powers_is_wrong_and_the_next_answer_is_graded():
    result = score("math", "\\boxed{9^{9^{9^9}}}", "\\boxed{\\sqrt{361}}", reward_timeout=1.5)
    assert result.total == [0, 1]
    assert result.metrics["reward/timeouts"] == 1


def test_the_choice_grader_scores_letters_and_refuses_other_references():
    assert score("choice", "B", "The answer is C.", problem=Problem("?", "B")).total == [1, 0]
    with pytest.raises(QarlError, match="letters from A to J"):
        score("choice", "B")


@pytest.mark.parametrize("chat", [False, True])
def test_a_trl_reward_gets_the_batch_as_trl_gives_it(chat):
    prompt = [{"role": "user", "content": "Q"}] if chat else "Q"

    def reward(prompts, completions, completion_ids, level, solution, trainer_state, log_metric, **kwargs):
        assert prompts == [prompt] * 2
        assert completions == ([[{"role": "assistant", "content": text}] for text in "ab"] if chat else ["a", "b"])
        assert (completion_ids, level, solution) == ([[0], [0]], [3, None], ["19", "20"])
        log_metric("step", trainer_state.global_step)
        return [0.25, True]

    with rewarder(reward) as rewards:
        problems = [Problem(prompt, "19", {"level": 3}), Problem(prompt, "20")]
        result = rewards.collect([rewards.submit(problems, rollouts("a", "b"), step=7)])
    assert result.total == [0.25, 1]
    assert result.metrics["reward/reward/step"] == 7


def test_a_verl_reward_gets_the_row_as_verl_gives_it():
    row = {"data_source": "sums", "reward_model": {"ground_truth": {"target": "19"}}, "extra_info": {"index": 4}}

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, ground_truth) == ("sums", {"target": "19"})
        assert extra_info == {"index": 4, "num_turns": 2, "rollout_reward_scores": {}}
        return {"score": len(solution_str), "acc": solution_str == "19", "pred": solution_str}

    result = score(compute_score, "19", "7", problem=Problem("Q", "19", row))
    assert result.total == [2, 1]
    assert result.metrics["reward/compute_score/acc"] == 0.5
    assert "reward/compute_score/pred" not in result.metrics


def test_async_functions_closures_and_partials_are_weighted_and_each_logged():
    bonus = 10

    async def batch(completions, **kwargs):
        await asyncio.sleep(0)
        return [bonus] * len(completions)

    async def single(solution_str, extra_info, scale):
        return extra_info["level"] * scale

    result = score([batch, functools.partial(single, scale=2), batch], "a", reward_weights=["1", "0.5", "-2"])
    assert result.total == [10 + 3 - 20]
    assert [result.metrics[f"reward/{name}"] for name in ("batch", "single", "batch_2")] == [10, 6, 10]


def test_none_and_nan_do_not_apply_and_are_counted():
    def some(completions):
        return [None, math.nan, 2]

    alone = score(some, "a", "b", "c")
    assert alone.total == [NAN, NAN, 2]
    assert (alone.metrics["reward/none"], alone.metrics["reward/mean"]) == (2, 2)
    assert score([some, "choice"], "A", "B", "A", problem=Problem("?", "A")).total == [1, 0, 3]


@pytest.mark.parametrize("convention", ["trl", "verl"])
@pytest.mark.parametrize("fault", ["raise", "hang", "crash", "exit", "text", "infinity"])
def test_a_fault_costs_one_response(convention, fault):
    def verl(solution_str):
        actions = {
            "raise": lambda: 1 / 0,
            "hang": lambda: time.sleep(600),
            "crash": lambda: os._exit(3),
            "exit": sys.exit,
            "text": lambda: "1",
            "infinity": lambda: math.inf,
        }
        return actions.get(solution_str, lambda: 1)()

    def trl(completions):
        return [verl(text) for text in completions]

    reward = trl if convention == "trl" else verl
    result = score(reward, "fine", fault, "fine", reward_timeout=0.5 if fault == "hang" else 30)
    assert result.total == [1, NAN, 1]
    assert (result.metrics["reward/failures"], result.metrics["reward/timeouts"]) == (1, fault == "hang")


def test_a_failed_reward_leaves_the_response_out_even_if_another_scored_it():
    result = score(["choice", lambda solution_str: 1 / len(solution_str)], "", "A", problem=Problem("?", "A"))
    assert result.total == [NAN, 2]


def test_a_reward_that_always_fails_stops_with_its_traceback():
    def broken(completions):
        raise KeyError("the cause")

    with pytest.raises(QarlError, match=r"(?s)broken failed on every response.*Traceback.*the cause"):
        score(broken, "a", "b")


def test_submitted_groups_are_joined_in_order_and_one_may_fail_whole():
    with rewarder(lambda solution_str: int(solution_str), reward_workers=2) as rewards:
        pending = [rewards.submit([SUM] * 2, rollouts(*texts)) for texts in ("12", "xy", "34")]
        assert rewards.collect(pending).total == [1, 2, NAN, NAN, 3, 4]


def test_the_overlong_penalty_is_dapos_and_is_kept_apart():
    texts = ["A".ljust(length) for length in (5, 12, 14, 20)]
    settings = {"problem": Problem("?", "A"), "limit": 20}
    result = score("choice", *texts, overlong_tokens=8, overlong_penalty=0.5, **settings)
    assert result.total == [1, 1, 0.875, 0.5]
    assert result.penalties == [0, 0, 0.125, 0.5]
    assert score("choice", *texts, **settings).total == [1] * 4
    with pytest.raises(QarlError, match="--overlong-tokens"):
        score("choice", *texts, overlong_tokens=21, **settings)


def test_the_examples_run():
    rewards = [f"{EXAMPLES}/trl_reward.py:brevity", f"{EXAMPLES}/verl_reward.py:compute_score"]
    assert score(rewards, "12 + 7 = 19", "20".ljust(32)).total == [2, 0.6]


def test_a_file_imports_its_neighbours_and_its_loading_is_not_timed(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 4")
    source = "import time, neighbour\ntime.sleep(1)\ndef f(solution_str): return neighbour.VALUE"
    (tmp_path / "math.py").write_text(source)
    assert score(f"{tmp_path}/math.py:f", "a", problem=Problem("Q", None), reward_timeout=0.5).total == [4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "does not exist"),
        ("def g(completions): ...", r"no function named f \(it has: g\)"),
        ("f = 3", "not a function"),
        ("def f(response, answer): ...", "TRL's"),
        ("def f(solution_str, reference): ...", "verl's"),
        ("def f(:", "SyntaxError"),
        ("import os; os._exit(7)", "exit code 7"),
    ],
)
def test_an_unusable_file_is_refused_at_the_start(tmp_path, source, message):
    if source:
        (tmp_path / "reward.py").write_text(source)
    with pytest.raises(QarlError, match=message):
        rewarder(f"{tmp_path}/reward.py:f")


def test_a_missing_column_is_named():
    with rewarder(lambda completions, topic: []) as rewards, pytest.raises(QarlError, match=r"`topic`.*level"):
        rewards.check([SUM])


def test_a_closure_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(QarlError, match="cannot be sent"):
        rewarder(lambda completions: lock)


@pytest.mark.parametrize(
    "values",
    [{"reward": "maths"}, {"reward": "f.py"}, {"reward": []}, {"reward_weights": [1, 2]}, {"reward_timeout": 0}],
)
def test_bad_settings_are_refused_by_name(values):
    with pytest.raises(QarlError, match="--reward"):
        Rewarder(RewardSettings.parse(values))


def test_only_built_in_graders_need_an_answer():
    assert RewardSettings().needs_answer
    assert not RewardSettings(reward="a.py:f").needs_answer


def test_a_callable_is_recorded_by_a_name_that_loads_it_or_says_why_not(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from trl_reward import brevity

    recorded = RewardSettings(reward=[brevity, lambda completions: []]).model_dump()["reward"]
    assert recorded == [f"{EXAMPLES}/trl_reward.py:brevity", "python:lambda"]
    with pytest.raises(QarlError, match="given from Python"):
        rewarder(recorded)


def length(completions):
    return [len(text) for text in completions]


def test_a_function_from_a_module_that_workers_cannot_import_still_runs():
    assert score(length, "abc").total == [3]


def test_the_manuals_rewards_run(tmp_path):
    source = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (EXAMPLES.parent / "docs/data.md").read_text()))
    (tmp_path / "manual.py").write_text(source)
    rewards = [f"{tmp_path}/manual.py:{name}" for name in re.findall(r"def (\w+)", source)]
    assert score(rewards, "19", "20.", "20").total == [1, 1, 0]
