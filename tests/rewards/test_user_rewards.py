"""Rewards of the shapes that people write for TRL and verl, and the ways in which they go wrong."""

import json
import math
import pickle
import time

import numpy as np
import pytest

from qarl.errors import QarlError, StepFailed
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.rewards.settings import RewardSettings

SUM = Problem("What is 12 + 7?", "19")
CHAT = Problem([{"role": "user", "content": "What is 12 + 7?"}], "19")
NAN = pytest.approx(math.nan, nan_ok=True)


def rewarder(reward, **settings):
    return Rewarder(RewardSettings.parse({"reward": reward, "reward_workers": 1} | settings))


def run(rewards, texts, problem=SUM, step=0, **rollout):
    rollouts = [Rollout([0], [0], None, text, True, **rollout) for text in texts]
    pending = rewards.submit([problem] * len(texts), rollouts, step=step).settled()
    return rewards.collect([pickle.loads(pickle.dumps(pending))])  # As it would come from another rank.


def score(reward, texts, **settings):
    with rewarder(reward, **settings) as rewards:
        return run(rewards, texts)


def test_threads_pools_and_subprocesses_work_in_a_reward(tmp_path):
    source = """
import multiprocessing, subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def size(text):
    return len(text)
def send_size(text, results):
    results.append(len(text))
def f(solution_str):
    if solution_str == "process":
        with multiprocessing.Manager() as manager:
            results = manager.list()
            child = multiprocessing.Process(target=send_size, args=(solution_str, results))
            child.start()
            child.join()
            return results[0]
    if solution_str == "shell":
        return int(subprocess.check_output("printf shell | wc -c", shell=True))
    pools = {"pool": multiprocessing.Pool, "spawned": multiprocessing.get_context("spawn").Pool}
    pools |= {"executor": ProcessPoolExecutor, "threads": ThreadPoolExecutor}
    with pools[solution_str](1) as pool:
        return sum(pool.map(size, [solution_str]))
"""
    (tmp_path / "pools.py").write_text(source)
    ways = ["process", "shell", "pool", "spawned", "executor", "threads"]
    assert score(f"{tmp_path}/pools.py:f", ways).total == [len(way) for way in ways]


def size(text):
    return len(text)


def test_a_reward_that_is_sent_without_its_module_can_use_a_pool():
    def reward(completions):
        import multiprocessing

        with multiprocessing.Pool(1) as pool:
            return pool.map(size, completions)

    assert score(reward, ["abc"]).total == [3]


def test_accuracy_is_the_graders_or_else_verls_acc():
    def shaped(solution_str):
        return {"score": 0.9 if solution_str == "B" else 5, "acc": np.bool_(solution_str == "B")}

    def plain(solution_str):
        return solution_str == "A"

    def judged(reward):
        with rewarder(reward) as rewards:
            result = run(rewards, "ABC", Problem("?", "C"))
        return result.correct, result.has_accuracy

    assert judged([plain, shaped]) == ([False, True, False], True)
    assert judged([shaped, "choice"]) == ([False, False, True], True)
    assert judged(plain) == ([True, False, False], False)


def test_each_rewards_scores_and_extras_are_kept_as_json():
    def trl(completions, log_extra):
        log_extra("seen", np.array(completions))
        return [None, 2]

    def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
        assert (data_sources, ground_truths, extra_infos[0]["num_turns"]) == (["", ""], ["19", "19"], 2)
        return [scale, {"score": 0, "seen": {1}, "loss": math.nan, "kind": int}]

    result = score([trl, verl_batch], "ab", reward_kwargs='{"scale": 7}')
    assert result.scores == {"trl": [None, 2], "verl_batch": [7, 0]}
    second = {"seen": "b", "verl_batch/seen": [1], "loss": None, "kind": "<class 'int'>"}
    assert json.loads(json.dumps(result.extras, allow_nan=False)) == [{"seen": "a"}, second]


def test_reward_kwargs_that_are_not_json_or_not_used_are_named(caplog):
    with pytest.raises(QarlError, match=r"--reward-kwargs.*JSON object"):
        RewardSettings.parse({"reward_kwargs": "scale=2"})
    rewarder("choice", reward_kwargs={"scale": 2}).close()
    assert "`scale`" in caplog.text


def test_a_schedule_can_follow_the_step_and_the_epoch():
    def reward(completions, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps, trainer_state.epoch]

    with rewarder(reward) as rewards:
        rewards.max_steps, rewards.steps_per_epoch = 20, 2
        assert run(rewards, "ab", step=5).total == [0.25, 2.5]


@pytest.mark.parametrize(
    ("read", "problem", "advice"),
    [
        (lambda completion: completion[0]["content"], SUM, r"Completions are text here.*\"role\": \"user\""),
        (lambda completion: completion.strip(), CHAT, "Completions are messages here"),
    ],
)
def test_a_reward_that_expects_the_other_form_of_completion_is_told_so(read, problem, advice):
    def reward(completions):
        return [len(read(completion)) for completion in completions]

    with rewarder(reward) as rewards, pytest.raises(StepFailed, match=advice):
        run(rewards, ["b", ""], problem)


@pytest.mark.parametrize("sees_prompt", [False, True])
def test_a_reward_for_older_verl_is_named_and_can_be_given_the_prompt(caplog, sees_prompt):
    def older(solution_str):
        return len(solution_str.partition("<|assistant|>")[2])

    texts = ["a" * length for length in range(8)]
    with rewarder(older, reward_sees_prompt=sees_prompt) as rewards:
        totals = [run(rewards, texts, prompt_text="Q<|assistant|>").total for _ in range(2)]
    assert totals[0] == (list(range(8)) if sees_prompt else [0] * 8)
    assert caplog.text.count("--reward-sees-prompt") == (not sees_prompt)


def test_rewards_see_tags_that_are_special_tokens():
    tagged = "<think>19</think><answer>20</answer>"
    with rewarder(
        ["math", lambda completions: [tagged in completions], lambda solution_str: len(solution_str)]
    ) as each:
        result = run(each, ["1920"], Problem("?", "20"), raw_text=tagged)
        assert list(result.scores.values()) == [[1], [1], [len(tagged)]]
        assert run(each, ["19"], raw_text="19 <unused 7>").scores["math"] == [1]


@pytest.mark.parametrize(
    ("prefill", "prompt_text", "is_open"),
    [
        (None, "Q<|assistant|><think>\n", True),
        (None, "Q<|assistant|><think>\n\n</think>\n\n", False),
        (None, "Reason after <think>. Q<|assistant|>", False),
        ("<think>Well,", "Q<|assistant|><think>Well,", True),
    ],
)
def test_thinking_that_the_prompt_opened_must_be_closed(prefill, prompt_text, is_open):
    prompt = CHAT.prompt + ([{"role": "assistant", "content": prefill}] if prefill else [])
    with rewarder("choice") as rewards:
        result = run(rewards, ["It is B", "Hmm.</think>B"], Problem(prompt, "B"), prompt_text=prompt_text)
    assert result.total == [not is_open, 1]


def test_a_reward_that_never_gives_a_number_stops_the_run():
    with rewarder(lambda solution_str: math.nan) as rewards, pytest.raises(StepFailed, match="NaN or None to every"):
        for _ in range(3):
            run(rewards, "ab")


def test_a_reward_may_not_apply_to_whole_batches():
    def sometimes(completions):
        return [1 if text == "a" else None for text in completions]

    with rewarder([sometimes, "choice"]) as rewards:
        assert [run(rewards, "BC", Problem("?", "B")).total for _ in range(30)] == [[1, 0]] * 30
    with rewarder(sometimes) as rewards:
        assert [run(rewards, text).total for text in "bbabbbbbba"][-2:] == [[NAN], [1]]


def test_rewards_that_would_overflow_are_failures():
    values = {"a": 1e308, "b": -1e308, "c": 10**400, "d": 2}
    result = score(lambda solution_str: {"score": values[solution_str], "size": 1e308}, "aabcdd")
    assert result.total == [NAN] * 4 + [2, 2]
    assert result.metrics["reward/failures"] == 4


def hanging(tmp_path, convention, hangs=lambda text: True):
    """A reward that adds a character to the file `calls` each time that it hangs."""

    def verl(solution_str):
        if hangs(solution_str):
            with (tmp_path / "calls").open("a") as calls:
                calls.write("x")
            time.sleep(600)
        return 1

    return verl if convention == "verl" else lambda completions: [verl(text) for text in completions]


@pytest.mark.parametrize("convention", ["trl", pytest.param("verl", marks=pytest.mark.slow)])
def test_a_reward_that_always_hangs_stops_within_a_few_timeouts(tmp_path, convention):
    with pytest.raises(StepFailed, match="--reward-timeout"):
        score(hanging(tmp_path, convention), "a" * 64, reward_timeout=0.2)
    assert len((tmp_path / "calls").read_text()) <= 4


@pytest.mark.slow
def test_several_responses_that_hang_in_a_row_cost_only_themselves(tmp_path):
    reward = hanging(tmp_path, "trl", hangs=lambda text: text == "h")
    assert score(reward, "hhha", reward_timeout=0.3).total == [NAN, NAN, NAN, 1]


def test_a_request_to_stop_abandons_a_hanging_reward_but_not_a_healthy_one(tmp_path, monkeypatch):
    monkeypatch.setattr("qarl.rewards.user_scorer._MIN_PATIENCE", 0.5)
    with rewarder(hanging(tmp_path, "trl", hangs=lambda text: text == "h"), reward_timeout=600) as rewards:
        rewards.interrupted = lambda: True
        assert run(rewards, "ab").total == [1, 1]
        with pytest.raises(StepFailed, match="asked to stop"):
            run(rewards, "ahh")
    assert (tmp_path / "calls").read_text() == "x"
