"""`--objective` and `--advantage`, and what is saved when a run fails."""

import math
import shutil
from pathlib import Path

import pytest
from training.runs import HELD_OUT, SHORT, flags, metrics, outcome, responses, reward, train, weights, write_rows

import qarl
from qarl.cli import main
from qarl.training import rollback

FUNCTIONS = Path(__file__).with_name("functions.py")
LEARNS = {"reward": reward("every_other"), "steps": 3}


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def failing_once(function, call, error=ZeroDivisionError):
    calls = []

    def fragile(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise error
        return function(*arguments)

    return fragile


def test_files_of_functions_train_resume_and_are_found_beside_a_recipe(tiny_model, tmp_path, caplog):
    shutil.copy(FUNCTIONS, tmp_path / "mine.py")
    (tmp_path / "recipe.toml").write_text('objective = "mine.py:tbpo"\nadvantage = "mine.py:above_the_worst"')
    settings = SHORT | LEARNS | {"model": tiny_model(), "data": write_rows(tmp_path / "sums.jsonl")}
    command = ["train", str(tmp_path / "recipe.toml"), *flags(updates_per_step=2, **settings)]
    assert main([*command, "--out", str(tmp_path / "whole")]) == 0
    assert main([*command, "--out", str(tmp_path / "broken"), "--steps", "1"]) == 0
    with (tmp_path / "mine.py").open("a") as file:
        file.write("# An edit.\n")
    assert main(["train", str(tmp_path / "broken/config.toml"), "--steps", "3"]) == 0
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert "objective file" in caplog.text and "advantage file" in caplog.text
    rows = metrics(tmp_path / "whole")
    assert [(row["step"], row["reward/mean"], row["mine/responses"]) for row in rows] == [
        (n, 0.5, 4) for n in (1, 2, 3)
    ]
    assert {row["mismatch/max_abs"] for row in rows} == {0}
    assert {row["advantage"] for row in responses(tmp_path / "whole")} == {0, 1}
    with pytest.raises(qarl.QarlError, match="--objective was"):
        qarl.train(tmp_path / "broken/config.toml", objective="grpo")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [-(0.75**0.5), 0.75**0.5]),
        ({"objective": "dr-grpo"}, [-0.5, 0.5]),
        ({"objective": "dr-grpo", "advantage": "normalized"}, [-(0.75**0.5), 0.75**0.5]),
        ({"advantage": "centered"}, [-0.5, 0.5]),
        ({"advantage": "raw"}, [0, 1]),
        ({"advantage": "raw", "samples_per_prompt": 1}, [0, 1]),
        ({"advantage": lambda rewards: (3 * rewards).tolist()}, [0, 3]),
    ],
)
def test_each_advantage_gives_its_formula(tiny_model, tmp_path, settings, expected):
    run = train(tiny_model(), tmp_path, **LEARNS | {"steps": 1} | settings)
    assert [row["advantage"] for row in responses(run)[:2]] == pytest.approx(expected, abs=1e-5)
    assert run.metrics[0]["updates/applied"] == 1


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda rewards: rewards.flatten(), r"returned shape \[8\].*\[2, 4\]"),
        (lambda rewards: None, "returned None"),
        (lambda rewards: rewards * math.inf, "returned NaN"),
        (lambda rewards: rewards.nothing, "raised AttributeError"),
    ],
)
def test_a_faulty_advantage_is_named_and_the_last_step_is_saved(tiny_model, tmp_path, faulty, message):
    calls = []

    def mine(rewards):
        calls.append(None)
        return faulty(rewards) if len(calls) == 2 else rewards

    with pytest.raises(qarl.QarlError, match=f"the advantage mine {message}"):
        train(tiny_model(), tmp_path, advantage=mine, **LEARNS)
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("code", ["def other(): pass", "import no_such_module", "loss = 3", "def loss(:", "exit()"])
def test_a_file_that_gives_no_function_is_refused_before_the_model_is_read(tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(qarl.QarlError, match="the objective loss"):
        train(tmp_path / "no-model", tmp_path / "run", objective=f"{tmp_path}/mine.py:loss")


@pytest.mark.parametrize(("updates", "call"), [(1, 3), (2, 5), (2, 6)])
def test_a_loss_that_fails_in_any_update_costs_no_whole_step(tiny_model, tmp_path, updates, call):
    settings = LEARNS | {"updates_per_step": updates, "objective": failing_once(qarl.tbpo_loss, call)}
    with pytest.raises(qarl.QarlError, match="the objective fragile raised ZeroDivisionError"):
        train(tiny_model(), tmp_path / "broken", **settings)
    assert saved_steps(tmp_path / "broken") == [2]
    train(tiny_model(), tmp_path / "broken", **settings)
    assert outcome(tmp_path / "broken") == outcome(train(tiny_model(), tmp_path / "whole", **settings))


def test_without_room_for_a_copy_half_a_step_is_never_saved(tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(rollback, "available_memory", lambda *_: 0)
    with pytest.raises(qarl.QarlError, match="ZeroDivisionError"):
        train(tiny_model(), tmp_path, updates_per_step=2, objective=failing_once(qarl.tbpo_loss, 6), **LEARNS)
    assert saved_steps(tmp_path) == []
    assert "step 2 cannot be saved" in caplog.text


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    return train(tiny_model(), tmp_path_factory.mktemp("whole"), eval_data=HELD_OUT, eval_every=2, **LEARNS)


@pytest.mark.parametrize("error", [MemoryError, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["callback", "learner", "evaluation"])
def test_whatever_ends_a_run_its_last_whole_step_is_saved(tiny_model, tmp_path, monkeypatch, unbroken, place, error):
    settings = LEARNS | {"eval_data": HELD_OUT, "eval_every": 2, "save_every": 0}
    if place == "callback":
        settings["callback"] = failing_once(lambda row: None, 2, error)
    elif place == "learner":
        monkeypatch.setattr(qarl.Learner, "forward_backward", failing_once(qarl.Learner.forward_backward, 3, error))
    else:
        from qarl.training import evaluator

        monkeypatch.setattr(evaluator, "grade_rollouts", failing_once(evaluator.grade_rollouts, 2, error))
    with pytest.raises(error):
        train(tiny_model(), tmp_path, **settings)
    assert saved_steps(tmp_path) == [2]
    resumed = train(tiny_model(), tmp_path, **settings)
    assert weights(resumed) == weights(unbroken)
    for ours, theirs in zip(resumed.metrics, unbroken.metrics, strict=True):
        assert {key: value for key, value in ours.items() if not key.startswith("time/")}.items() <= theirs.items()
        assert ours.keys() == theirs.keys()


def test_a_divergence_saves_the_step_before_it(tiny_model, tmp_path, monkeypatch):
    optim_step, rates = qarl.Learner.optim_step, iter([1e-3, 1e-3, 1e30])
    monkeypatch.setattr(qarl.Learner, "optim_step", lambda learner, lr: optim_step(learner, next(rates, lr)))
    with pytest.raises(qarl.QarlError, match="diverged at step 3"):
        train(tiny_model(), tmp_path / "broken", **LEARNS)
    assert saved_steps(tmp_path / "broken") == [2]
    assert weights(train(tiny_model(), tmp_path / "broken", **LEARNS)) == weights(
        train(tiny_model(), tmp_path / "whole", **LEARNS)
    )


def test_a_model_that_is_older_than_the_last_checkpoint_is_loaded_with_a_warning(tiny_model, tmp_path, caplog):
    train(tiny_model(), tmp_path, steps=1)
    with pytest.raises(ZeroDivisionError):
        train(tiny_model(), tmp_path, steps=3, callback=lambda row: 1 / 0)
    qarl.load(tmp_path)
    qarl.load(train(tiny_model(), tmp_path, steps=3))
    assert caplog.text.count("older than its last checkpoint") == 1
