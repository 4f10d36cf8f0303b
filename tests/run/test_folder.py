import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from run.standin import DEFAULTS, contents, fail_at, logged_steps, open_run, outcome, rollout, train

from qarl.errors import QarlError
from qarl.run import folder


def test_a_run_leaves_the_documented_files(tmp_path):
    train(tmp_path, template={"thinking": False, "tools": None})
    names = {"checkpoints", "config.toml", "metrics.jsonl", "model", "qarl.json", "report.html", "rollouts"}
    assert {path.name for path in tmp_path.iterdir()} - {".qarl.lock"} == names
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (config["out"], config["lr"], config["template"]) == (str(tmp_path), 0.5, {"thinking": False})
    assert "system_prompt" not in config


@pytest.mark.parametrize("name", ["notes.txt", "config.toml", "metrics.jsonl", "model/config.json", ".git/HEAD"])
def test_a_folder_with_other_files_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(QarlError, match="holds other files"):
        train(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_file_is_refused_untouched(tmp_path, out):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(QarlError, match="--out"):
        train(tmp_path / out)
    assert contents(tmp_path) == {"file": b"mine"}


def test_files_that_a_user_adds_to_a_run_stay(tmp_path):
    train(tmp_path, steps=2)
    mine = ["notes.txt", "download.partial", "model.previous", "checkpoints/step-best", "rollouts/step-2.txt"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    train(tmp_path)
    assert contents(tmp_path, *mine) == dict.fromkeys(mine, b"mine")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.25}, "--lr was 0.5 and is now 0.25"),
        ({"system_prompt": "Be brief"}, "--system-prompt was not set and is now 'Be brief'"),
        ({"steps": 5}, "already done 6 steps"),
        ({"defaults": {**DEFAULTS, "added": 1}, "added": 2}, "--added was 1 and is now 2"),
    ],
)
def test_a_change_that_affects_the_result_is_refused_by_name(tmp_path, change, message):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(QarlError, match=message):
        train(tmp_path, **change)
    assert contents(tmp_path) == before


def test_editing_config_toml_does_not_hide_a_change(tmp_path):
    train(tmp_path)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("lr = 0.5", "lr = 0.25"))
    with pytest.raises(QarlError, match="--lr"):
        train(tmp_path, lr=0.25)


def test_a_length_in_epochs_is_checked_once_it_is_known(tmp_path):
    train(tmp_path)
    with open_run(tmp_path, steps=1, epochs=2) as run:
        run.check_length(6)
        with pytest.raises(QarlError, match="already done 6"):
            run.check_length(5)


def test_a_moved_and_extended_run_equals_an_unbroken_one(tmp_path):
    train(tmp_path / "whole")
    train(tmp_path / "short", steps=3)
    moved = (tmp_path / "short").rename(tmp_path / "moved")
    train(moved, save_every=5, defaults={**DEFAULTS, "added": (1, 2)})
    train(moved, defaults={**DEFAULTS, "added": (1, 2)})
    assert outcome(moved) == outcome(tmp_path / "whole")
    assert tomllib.loads((moved / "config.toml").read_text())["steps"] == 6


def test_a_finished_run_without_checkpoints_is_not_trained_over(tmp_path):
    train(tmp_path / "run")
    (tmp_path / "run/checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(QarlError, match="no checkpoint"):
        train(tmp_path / "run")


@pytest.mark.parametrize(("text", "message"), [("", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "Upgrade")])
def test_an_unreadable_record_is_named(tmp_path, text, message):
    train(tmp_path)
    (tmp_path / "qarl.json").write_text(text)
    with pytest.raises(QarlError, match=message):
        train(tmp_path)


def test_a_failure_before_any_record_leaves_nothing(tmp_path):
    with pytest.raises(MemoryError), open_run(tmp_path / "runs/a"):
        raise MemoryError
    with pytest.raises(MemoryError):
        train(tmp_path / "runs/a", during=fail_at(1))
    assert contents(tmp_path) == {}


def test_a_run_that_only_evaluated_does_not_block_other_settings(tmp_path):
    with open_run(tmp_path) as run:
        run.restore({})
        run.record(0, {"eval/sums/accuracy": 0.5})
    train(tmp_path, lr=0.25)
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("failing", [2, 3, 4])
@pytest.mark.parametrize(
    "tear",
    [lambda text: text, lambda text: text[:-1], lambda text: text + b'{"step": 1', lambda text: text + b"\0\xff" * 9],
)
def test_no_step_is_lost_or_repeated_after_a_torn_line(tmp_path, failing, tear):
    train(tmp_path / "whole")
    with pytest.raises(MemoryError):
        train(tmp_path / "broken", during=fail_at(failing))
    metrics = tmp_path / "broken/metrics.jsonl"
    metrics.write_bytes(tear(metrics.read_bytes()))
    train(tmp_path / "broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_logs_are_strict_json_and_keep_any_text(tmp_path):
    text = 'a\u2028b\x85\n"\ud800😀'
    with open_run(tmp_path) as run:
        run.restore({})
        metrics = {"a": float("nan"), "b": np.float32("inf"), "c": torch.tensor(0.5), "d": np.int64(3), "e": None}
        run.record(1, metrics, [rollout(1, response=text, reward=float("nan"))])
        assert run.history() == [{"step": 1, "a": None, "b": None, "c": 0.5, "d": 3, "e": None}]
    [line] = (tmp_path / "rollouts/step-000001.jsonl").read_text().splitlines()
    assert json.loads(line) == rollout(1, response=text, reward=None)


def test_a_failed_publication_keeps_the_earlier_model(tmp_path):
    train(tmp_path)
    before = contents(tmp_path, "*model*", "model/*")
    with open_run(tmp_path) as run, pytest.raises(ZeroDivisionError):
        run.publish_model(lambda draft: (draft / "model.safetensors").write_text("half") / 0)
    assert contents(tmp_path, "*model*", "model/*") == before


def test_the_report_stays_current_at_a_cost_linear_in_the_run(tmp_path, monkeypatch):
    now, reported = [0.0], []

    def write_report(folders, out):
        now[0] += run.step * 0.01
        reported.append(run.step)

    monkeypatch.setattr(folder, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(folder, "write_report", write_report)
    with open_run(tmp_path) as run:
        run.restore({})
        for step in range(1, 301):
            now[0] += 5
            run.record(step, {})
    assert (reported[0], reported[-1]) == (1, 300)
    assert len(reported) > 10
    assert sum(reported) < 8 * 300


def test_opening_does_not_import_torch(tmp_path):
    code = "import sys, standin\nwith standin.open_run(sys.argv[1]): print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parent, capture_output=True)
    assert done.stdout.strip() == b"False", done.stderr
