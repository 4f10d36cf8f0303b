import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import tiny
import torch
from training.runs import (
    HELD_OUT,
    PROBLEMS,
    REWARDS,
    SHORT,
    flags,
    metrics,
    outcome,
    responses,
    reward,
    train,
    write_rows,
)

import qarl
from qarl.cli import main
from qarl.learn.state import LearnerState
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.training.experience import Collector
from qarl.training.settings import TrainSettings

KINDS = {
    "adamw": {"updates_per_step": 2, "warmup_steps": 2, "decay_steps": 2, "weight_decay": 0.1},
    "muon": {"optimizer": "muon", "scheme": "w4a16", "family": "qwen3_moe"},
    "lora": {"lora_rank": 4, "family": "qwen2"},
    "kl": {"kl_coef": 0.1, "objective": "grpo"},
    "dynamic": {"objective": "dapo", "reward": reward("parity_on_some")},
    "bf16 learner": {"learner": "bf16", "reward": reward("parity_in_verl"), "reward_workers": 2},
}


def signal_after(step, number=signal.SIGINT):
    return lambda row: row["step"] == step and signal.raise_signal(number)


def packed(model):
    parts = [(layer.weight.codes, layer.weight.scales, layer.bias) for layer in model.weights.linears.values()]
    tensors = [model.weights.embedding, *model.weights.small_weights.values(), *sum(parts, ())]
    return [tensor.contiguous().view(torch.uint8) for tensor in tensors if tensor is not None]


@pytest.fixture
def checked_rollouts(monkeypatch):
    """Compares the sampler's codes with a fresh quantization of the masters before each rollout."""
    states, steps = [], []
    init, begin = LearnerState.__init__, Collector.begin

    def checked(self, step, *arguments):
        sampled = states[-1].sampler_model()
        fresh = Weights.quantize(
            sampled.config,
            sampled.weights.plan,
            sampled.kernels,
            states[-1].masters,
            calibration=states[-1].calibration,
        )
        assert all(map(torch.equal, packed(sampled), packed(Transformer(fresh))))
        steps.append(step)
        return begin(self, step, *arguments)

    monkeypatch.setattr(LearnerState, "__init__", lambda self, *a, **k: states.append(self) or init(self, *a, **k))
    monkeypatch.setattr(Collector, "begin", checked)
    return steps


@pytest.mark.parametrize("kind", KINDS)
def test_stopping_and_extending_give_the_unbroken_run(tiny_model, tmp_path, checked_rollouts, kind):
    settings = KINDS[kind] | {"prompts_per_step": 4, "lr": 3e-3}
    model = tiny_model(settings.pop("family", "llama"))
    whole = train(model, tmp_path / "whole", steps=4, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path / "broken", steps=3, callback=signal_after(2), **settings)
    assert not (tmp_path / "broken/model").exists()
    train(model, tmp_path / "broken", steps=3, **settings)
    train(model, tmp_path / "broken", steps=4, **settings)
    assert checked_rollouts == [1, 2, 3, 4] * 2
    assert all(row["weights/flipped"] > 0 for row in whole.metrics)
    assert outcome(tmp_path / "broken") == outcome(whole)


def test_sigterm_saves_and_a_run_that_then_ends_there_is_evaluated(tiny_model, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(tiny_model(), tmp_path, steps=9, eval_data=HELD_OUT, callback=signal_after(2, signal.SIGTERM))
    run = train(tiny_model(), tmp_path, steps=2, eval_data=HELD_OUT)
    assert ["eval/held-out/accuracy" in row for row in metrics(run)] == [True, False, True]
    before = metrics(run), outcome(run)
    train(tiny_model(), tmp_path, steps=2, eval_data=HELD_OUT)
    assert (metrics(run), outcome(run)) == before


def test_ctrl_c_in_the_last_step_finishes_the_run_and_still_reaches_the_caller(tiny_model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model(), tmp_path, callback=signal_after(2))
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    "moments",
    [
        "kill-in-a-checkpoint",
        pytest.param("kill-in-a-step kill-in-the-first-checkpoint kill-in-the-model", marks=pytest.mark.slow),
        pytest.param("ctrl-c sigterm", marks=pytest.mark.slow),
    ],
)
def test_real_processes_that_are_killed_or_signalled_end_as_an_unbroken_run(tiny_model, tmp_path, moments):
    settings = SHORT | {"model": tiny_model(), "data": write_rows(tmp_path / "sums.jsonl"), "reward": reward("parity")}
    settings |= {"steps": 5, "save_every": 2}
    command = [sys.executable, Path(__file__).with_name("killed.py"), tmp_path / "killed", moments, *flags(**settings)]
    subprocess.run(command, check=True, timeout=600)
    whole = qarl.train(out=tmp_path / "whole", **settings)
    runs = list((tmp_path / "killed").iterdir())
    assert len(runs) == len(moments.split())
    for run in runs:
        assert outcome(run) == outcome(whole), run
        assert not list(run.rglob("*.partial")), run


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    return train(tiny_model(), tmp_path_factory.mktemp("finished"))


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.5},
        {"seed": 1},
        {"scheme": "bf16"},
        {"reward": "math"},
        {"system_prompt": "Be brief."},
        {"dynamic_sampling": True},
        {"tbpo_cap": math.inf},
        {"data": PROBLEMS[::-1]},
        {"steps": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_is_refused_by_name_and_loses_nothing(tiny_model, finished, change):
    before = {path: path.read_bytes() for path in finished.path.rglob("*") if path.is_file()}
    with pytest.raises(qarl.QarlError, match="--" + next(iter(change)).replace("_", "-")):
        train(tiny_model(), finished.path, **change)
    assert before == {path: path.read_bytes() for path in finished.path.rglob("*") if path.is_file()}


def test_no_incidental_setting_changes_the_result(tiny_model, tmp_path, finished):
    changes = {"save_every": 1, "keep_checkpoints": 1, "trackers": [], "memory_check": False}
    changes |= {"vllm_timeout": 5, "gradient_sync": "update"}
    changes |= {"eval_data": HELD_OUT, "eval_every": 1, "eval_samples": 2, "eval_temperature": 0.5}
    changes |= {"kv_cache_gib": 2e-5, "rollout_batch": 3, "prefill_tokens": 5, "recompute_activations": True}
    changes |= {"reward_timeout": 100, "reward_workers": 3, "cuda_graphs": False}
    incidental = TrainSettings.fields().keys() - TrainSettings.fixed()
    assert incidental - changes.keys() <= {"out", "data", "micro_batch_tokens", "device", "vllm_url", "log_tokens"}
    train(tiny_model(), tmp_path, steps=1)
    assert outcome(train(tiny_model(), tmp_path, **changes)) == outcome(finished)


def test_a_mended_reward_and_a_smaller_micro_batch_rescue_a_run_with_a_warning(tiny_model, tmp_path, caplog):
    file = tmp_path / "mine.py"
    file.write_text(
        "def f(completions, trainer_state): return [1 / (1 - trainer_state.global_step)] * len(completions)"
    )
    with pytest.raises(qarl.QarlError, match="ZeroDivisionError"):
        train(tiny_model(), tmp_path / "run", reward=f"{file}:f")
    file.write_text("def f(completions): return [0] * len(completions)")
    run = train(tiny_model(), tmp_path / "run", reward=f"{file}:f", micro_batch_tokens=64)
    assert [row["reward/mean"] for row in run.metrics] == [1, 0]
    assert "mine.py has changed" in caplog.text and "--micro-batch-tokens has changed" in caplog.text


def test_another_model_under_the_same_name_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    train(model, tmp_path / "run", lora_rank=2, steps=1)
    tiny.make_model("llama", initializer_range=0.05).save_pretrained(model)
    with pytest.raises(qarl.QarlError, match="weights of --model"):
        train(model, tmp_path / "run", lora_rank=2)
    tiny.make_tokenizer("Q: " + tiny.TEMPLATE).save_pretrained(model)
    with pytest.raises(qarl.QarlError, match="chat template of --model"):
        train(model, tmp_path / "run", lora_rank=2)


@pytest.mark.parametrize("in_memory", [False, True])
def test_config_toml_repeats_and_resumes_a_run_from_any_folder(tiny_model, tmp_path, monkeypatch, in_memory):
    shutil.copytree(tiny_model(), tmp_path / "first/tiny")
    shutil.copy(REWARDS, tmp_path / "first")
    monkeypatch.chdir(tmp_path / "first")
    data = PROBLEMS if in_memory else write_rows(Path("sums.jsonl"))
    awkward = {"tbpo_cap": math.inf, "stop": ["\n"], "chat_template_args": "a=false", "system_prompt": 'é "\\'}
    length = {"steps": None, "epochs": 0.5}
    train("tiny", "run", data=data, eval_data=HELD_OUT, reward="rewards.py:parity", **awkward, **length)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "first/run/config.toml", "--out", "again"]) == 0
    assert outcome("again") == outcome("first/run")
    first, again = (tomllib.loads(Path(run, "config.toml").read_text()) for run in ("first/run", "again"))
    assert first | {"out": None} == again | {"out": None}
    assert main(["train", "first/run/config.toml", "--steps", "3"]) == 0
    assert metrics("first/run")[-1]["step"] == 3


def test_a_recipes_inputs_are_found_beside_it_or_else_in_the_working_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), "project/tiny")
    shutil.copy(REWARDS, "project")
    write_rows(Path("project/sums.jsonl"))
    write_rows(Path("sums.jsonl"), [])
    write_rows(Path("products.jsonl"), HELD_OUT)
    Path("project/recipe.toml").write_text(
        'model = "tiny"\ndata = ["sums.jsonl"]\neval-data = "products.jsonl"\nreward = "rewards.py:parity"\nout = "run"'
    )
    qarl.train("project/recipe.toml", **SHORT)
    assert "eval/products/accuracy" in metrics("run")[-1]


def test_a_run_keeps_the_date_that_its_template_first_wrote(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tiny.make_tokenizer('{{ strftime_now("%j %H:%M:%S.%f") }}' + tiny.TEMPLATE).save_pretrained(model)
    for steps in (1, 2):
        run = train(model, tmp_path / "run", steps=steps, log_tokens=True)
    assert len({tuple(row["prompt_ids"][:19]) for row in responses(run)}) == 1


@pytest.mark.parametrize("first_release", [True, False])
def test_data_that_is_read_in_a_new_way_resumes_only_a_run_from_before(tiny_model, tmp_path, caplog, first_release):
    rows = [row | {"table": "a | b\n1 | 2\n3 | 4"} for row in PROBLEMS]
    record = train(tiny_model(), tmp_path, steps=1).path / "qarl.json"
    if first_release:
        fingerprints = json.loads(record.read_text())["fingerprints"]
        del fingerprints["began"]
        tiny.edit_json(record, fingerprints=fingerprints)
        with pytest.raises(qarl.QarlError, match="has changed"):
            train(tiny_model(), tmp_path, data=PROBLEMS[1:])
        assert len(train(tiny_model(), tmp_path, data=rows).metrics) == 2
        assert "reads the training data differently" in caplog.text
    else:
        with pytest.raises(qarl.QarlError, match="has changed"):
            train(tiny_model(), tmp_path, data=rows)


def test_numerics_that_a_resuming_command_leaves_out_are_the_runs(tiny_model, tmp_path):
    train(tiny_model(), tmp_path, steps=1, tbpo_band="auto")
    assert 'tbpo_band = "auto"' in (train(tiny_model(), tmp_path).path / "config.toml").read_text()
    with pytest.raises(qarl.QarlError, match="--tbpo-band was 'auto'"):
        train(tiny_model(), tmp_path, tbpo_band="fixed")


def test_a_signal_ends_the_wait_for_a_reward_that_hangs(tiny_model, tmp_path):
    def hangs_in_step_two(completions, trainer_state, parent=os.getpid(), **_):  # noqa: B008
        if trainer_state.global_step:
            os.kill(parent, signal.SIGTERM)
            time.sleep(600)
        return [index % 2 for index in range(len(completions))]

    with pytest.raises(SystemExit, match="143"):
        train(tiny_model(), tmp_path, reward=hangs_in_step_two, reward_timeout=60)
    assert (tmp_path / "checkpoints/step-000001").exists()
