import re

import pytest

from qarl.data.loading import DataSettings, load_training
from qarl.records import Problem, Rollout
from qarl.rewards.check import check_reward
from qarl.rewards.rewarder import Rewarder
from qarl.rewards.settings import RewardSettings

SUMS = [Problem(f"What is {n} + 100?", str(n + 100)) for n in range(40)]


def rewarder(reward, **settings):
    return Rewarder(RewardSettings.parse({"reward": reward, "reward_workers": 1} | settings))


def check(reward, problems=SUMS, graders_only=False, **settings):
    with rewarder(reward, **settings) as rewards:
        return check_reward(rewards, problems, graders_only)


def test_a_sound_grader_pays_only_the_reference():
    result = check("math")
    assert [(trial.rows, trial.paid, trial.mean_reward) for trial in result.trials] == [(32, 32, 1)] + [(32, 0, 0)] * 3
    assert result.warnings == []


@pytest.mark.parametrize("pattern", [r"#### (\d+)", r"<think>.*</think>\s*<answer>(\d+)</answer>"])
def test_a_reward_may_want_its_own_form_and_scale(pattern):
    def reward(solution_str, ground_truth):
        stated = re.fullmatch(pattern, solution_str, re.DOTALL)
        return -3 if not stated else -1 if stated[1] == ground_truth else -2

    assert check(reward).warnings == []


@pytest.mark.parametrize(
    ("reward", "warned_of"),
    [
        (lambda solution_str: 0, ["does not pay the reference"]),
        (lambda solution_str: 1, ["another row's", "an empty response", "a copy of the prompt"]),
        (lambda solution_str: "boxed" in solution_str, ["another row's"]),
        (lambda solution_str: None, ["NaN or None"]),
        (lambda solution_str: 1 / 0, ["ZeroDivisionError"]),
    ],
)
def test_a_reward_that_pays_the_wrong_responses_is_named(reward, warned_of):
    warnings = check(reward).warnings
    assert len(warnings) == len(warned_of)
    assert all(words in warning for words, warning in zip(warned_of, warnings, strict=True))


def test_an_answer_that_ends_its_prompt_is_noticed_without_calling_the_users_reward(tmp_path):
    puzzles = [Problem([{"role": "user", "content": f"Use 2 and 3 to make {n}."}], str(n)) for n in range(5, 20)]
    rewards = [lambda solution_str: (tmp_path / "called").touch(), "math"]
    (warning,) = check(rewards, puzzles, graders_only=True, reward_weights=[1, 0]).warnings
    assert "a copy of the prompt on 15 of 15" in warning
    assert not (tmp_path / "called").exists()


def test_data_without_answers_gets_the_other_trials():
    result = check(lambda completions: [0] * len(completions), [Problem("Say hello.", None)])
    assert [trial.response for trial in result.trials] == ["an empty response", "a copy of the prompt"]
    assert result.warnings == []


def test_a_check_logs_nothing_and_uses_up_no_warning(caplog):
    with rewarder(lambda completions: [1 / len(text) for text in completions]) as rewards:
        check_reward(rewards, SUMS[:4])
        assert not caplog.records
        rollouts = [Rollout([0], [0], None, text, True) for text in ("", "a")]
        rewards.collect([rewards.submit(SUMS[:2], rollouts)])
    assert "failed on a batch" in caplog.text
    assert "failed on 1 of 2" in caplog.text


@pytest.mark.slow
def test_the_built_in_and_public_sets_raise_no_alarm(public_data):
    files = ["gsm8k/test.jsonl", "math500/test.jsonl", "aime24/test.jsonl", "amc23/test.jsonl", "mawps/addsub.jsonl"]
    with rewarder("math") as rewards:
        for source in ["arithmetic", *(str(public_data / file) for file in files)]:
            problems = load_training(DataSettings(data=source)).problems
            assert check_reward(rewards, problems, graders_only=True).warnings == [], source
