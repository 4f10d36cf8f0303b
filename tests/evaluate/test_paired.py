import json
import math
import random

import pytest
from training.runs import HELD_OUT, read_rows, reward, train, write_rows

import qarl
from qarl.cli import main
from qarl.evaluate.accuracy import summarize
from qarl.evaluate.paired import by_problem, paired_difference


def scores(values):
    return by_problem(map(str, range(len(values))), values)


def test_right_and_wrong_answers_give_agresti_and_mins_interval():
    both, gained, lost, neither = 30, 12, 3, 55
    before = [1] * both + [0] * gained + [1] * lost + [0] * neither
    after = [1] * both + [1] * gained + [0] * lost + [0] * neither
    b, c, n = gained + 0.5, lost + 0.5, 102
    half = 1.959964 * math.sqrt(b + c - (b - c) ** 2 / n) / n
    difference = paired_difference(scores(before), scores(after))
    assert (difference.mean, difference.problems) == (pytest.approx(0.09), 100)
    assert difference.interval == pytest.approx(((b - c) / n - half, (b - c) / n + half))


@pytest.mark.parametrize(("problems", "samples"), [(10, 1), (100, 1), (30, 8)])
def test_the_interval_covers_the_true_gain(problems, samples):
    draw, covered = random.Random(0), 0
    keys = [str(index) for index in range(problems) for _ in range(samples)]
    for _ in range(400):
        chances = {key: 0.8 * draw.random() for key in keys}
        before, after = (by_problem(keys, [draw.random() < chances[k] + gain for k in keys]) for gain in (0, 0.1))
        low, high = paired_difference(before, after).interval
        covered += low <= 0.1 <= high
    assert 0.92 <= covered / 400 < 1


def test_repeating_a_set_narrows_neither_interval():
    before, after = [1, 0, 0] * 10, [1, 1, 0] * 10
    keys = [str(index) for index in range(30)] * 32
    once, repeated = summarize([[value] for value in after]), summarize([[value] for value in after * 32], keys)
    assert (repeated.problems, repeated.interval) == (30, pytest.approx(once.interval))
    difference = paired_difference(by_problem(keys, before * 32), by_problem(keys, after * 32))
    assert difference.interval == pytest.approx(paired_difference(scores(before), scores(after)).interval)


def test_only_problems_with_a_score_on_both_sides_are_paired():
    assert paired_difference(scores([0, None, 1, math.nan]), scores([1, 1, 1, 1, 1])).mean == 0.5
    assert paired_difference({}, scores([1])) is None


@pytest.fixture(scope="module")
def learned(tiny_model, tmp_path_factory):
    """Its reward has no notion of correct, and its evaluation set holds each of 12 problems twice."""
    folder = tmp_path_factory.mktemp("learned")
    rows = [{"question": f"Count to {n}", "answer": str(n)} for n in range(12)]
    settings = {"reward": reward("low_tokens"), "steps": 6, "samples_per_prompt": 16, "lr": 3e-3, "scheme": "w4a8"}
    return train(tiny_model(), folder / "run", eval_data=write_rows(folder / "twice.jsonl", rows * 2), **settings)


def test_a_runs_gain_is_that_of_eval_against_its_first_model(learned, tiny_model, capsys):
    command = ["eval", str(learned.path), "--against", str(tiny_model()), "--reward", reward("low_tokens")]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    figures, first, last = result["sets"]["twice"], learned.metrics[0], learned.metrics[-1]
    assert result["against"] == {"model": str(tiny_model()), "scheme": "w4a8"}
    assert figures["against"]["reward"]["mean"] == first["eval/twice/reward"]
    assert figures["difference"] == pytest.approx(last["eval/twice/reward"] - first["eval/twice/reward"])
    assert figures["difference_interval"] == [last["eval/twice/gain_low"], last["eval/twice/gain_high"]]
    assert figures["difference"] == last["eval/twice/gain"] > 0
    assert figures["problems"] == figures["paired_problems"] == last["eval/twice/problems"] == 12

    assert main(["eval", command[3], "--against", command[1], *command[4:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sets"]["twice"]["difference"] == -figures["difference"]

    assert main(command) == 0
    shown = capsys.readouterr()
    assert f"n = 12: {figures['difference']:+.3f} in mean reward" in shown.out
    assert "accuracy" not in (shown.out + shown.err).lower()


def test_a_runs_last_line_gives_n_and_the_difference_and_calls_no_reward_accuracy(learned, capsys):
    assert main(["train", str(learned.path / "config.toml")]) == 0
    shown = capsys.readouterr().out
    assert shown.splitlines()[-1].startswith("Mean reward on twice: ")
    assert f"n = 12. Paired difference: {learned.metrics[-1]['eval/twice/gain']:+.3f}" in shown.splitlines()[-1]
    assert "accuracy" not in shown.lower() and "(wrong)" not in shown


def test_another_temperature_is_not_taken_for_a_gain(tiny_model, tmp_path):
    settings = {"lr": 0, "eval_data": HELD_OUT}
    assert train(tiny_model(), tmp_path, steps=1, **settings).metrics[-1]["eval/held-out/gain"] == 0
    assert "eval/held-out/gain" not in train(tiny_model(), tmp_path, eval_samples=2, **settings).metrics[-1]


def test_a_run_keeps_what_it_evaluated(tiny_model, tmp_path):
    def step_seen(completions, trainer_state, log_extra, **_):
        log_extra("characters", [len(text) for text in completions])
        return [float(trainer_state.global_step)] * len(completions)

    settings = {"reward": ["math", step_seen], "eval_data": HELD_OUT, "eval_every": 1, "log_tokens": True}
    run = train(tiny_model(), tmp_path, **settings)
    for step in range(3):
        rows = read_rows(tmp_path / f"evaluations/step-{step:06}.jsonl")
        assert [(row["set"], row["prompt"]) for row in rows] == [("held-out", row["question"]) for row in HELD_OUT]
        for row in rows:
            assert row["scores"] == {"math": float(row["correct"]), "step_seen": step}
            assert list(row["extras"].values()) == [len(row["response"])]
    assert qarl.load(run).logprobs(row["prompt_ids"], row["token_ids"]).tolist() == row["logprobs"]
