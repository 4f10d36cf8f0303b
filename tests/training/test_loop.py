import gc
import json
import logging
import math
import shutil
import signal
import subprocess
import sys
import textwrap
from statistics import fmean
from typing import get_args

import pytest
import torch
import transformers
from training.rewards import low_tokens
from training.runs import HELD_OUT, PROBLEMS, metrics, responses, reward, train, weights

import qarl
from qarl.learn.objectives import OBJECTIVES
from qarl.learn.optimizer import Optimizer
from qarl.learn.state import LearnerState
from qarl.model.transformer import Transformer
from qarl.training import memory
from qarl.training.advice import Adviser
from qarl.training.settings import TrainSettings

PROMISED = """step reward/mean response/length response/truncated entropy grad_norm mismatch/max_abs mismatch/kl
band/dropped errors/repetition errors/garbled weights/flipped tokens/generated time/rollout time/reward time/update
time/step""".split()  # noqa: SIM905


def choices(name):
    if name == "objective":
        return [objective for objective in OBJECTIVES if objective != "sft"]
    return get_args(TrainSettings.fields()[name].annotation)


def evaluated_steps(run):
    return [row["step"] for row in metrics(run) if "eval/held-out/accuracy" in row]


@pytest.fixture(scope="module")
def plain(tiny_model, tmp_path_factory):
    return train(tiny_model(), tmp_path_factory.mktemp("plain"), temperature=0.6, updates_per_step=2)


@pytest.fixture(scope="module")
def often_ending(tiny_model, tmp_path_factory):
    """A model for which one token in eight is an end."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("ending") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 269, 8))}))
    return folder


def test_every_step_logs_every_promised_number(plain):
    assert [row["step"] for row in metrics(plain)] == [1, 2]
    assert plain.metrics == metrics(plain)
    for row in metrics(plain):
        assert all(type(row[key]) in (int, float) for key in PROMISED)
        assert row["grad_norm"] > 0 and 0 < row["weights/flipped"] < 1
        assert row["time/step"] >= row["time/rollout"] + row["time/reward"] + row["time/update"]


def test_the_metrics_agree_with_the_saved_responses(plain):
    for row in metrics(plain):
        saved = responses(plain, row["step"])
        assert [each["group"] for each in saved] == [0] * 4 + [1] * 4
        assert row["reward/mean"] == sum(each["reward"] for each in saved) / 8
        assert row["tokens/generated"] == 8 * row["response/length"] == sum(each["tokens"] for each in saved)
        assert row["response/truncated"] == sum(not each["finished"] for each in saved) / 8


def test_the_folder_holds_a_changed_model_that_transformers_loads(plain, tiny_model):
    names = {"config.toml", "metrics.jsonl", "rollouts", "checkpoints", "model", "report.html"}
    assert names <= {path.name for path in plain.path.iterdir()}
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny_model(), plain.path / "model"))
    assert all(not torch.equal(a, b) for a, b in zip(before.parameters(), after.parameters(), strict=True))


def test_the_reward_rises(tiny_model, tmp_path):
    run = train(tiny_model(), tmp_path, reward=reward("low_tokens"), steps=12, samples_per_prompt=16, lr=3e-3)
    assert run.metrics[0]["reward/mean"] < 0.6 and run.metrics[-1]["reward/mean"] > 0.8


def test_mismatch_is_zero_at_another_temperature(plain):
    assert [(row["mismatch/max_abs"], row["mismatch/kl"]) for row in plain.metrics] == [(0, 0), (0, 0)]


def test_a_batch_dependent_kernel_trips_the_mismatch(tiny_model, tmp_path, monkeypatch, caplog):
    kernels = type(qarl.load(tiny_model())._model().kernels)
    gemm = kernels.gemm
    monkeypatch.setattr(kernels, "gemm", lambda *a, **k: (y := gemm(*a, **k)).mul_(1 + len(y) / 512))
    run = train(tiny_model(), tmp_path)
    assert all(row["mismatch/max_abs"] > 0 for row in run.metrics)
    assert "should be equal" in caplog.text


def test_each_scheme_is_exact_and_gives_other_weights(tiny_model, tmp_path):
    always_trains = reward("every_other")
    runs = [train(tiny_model(), tmp_path / name, scheme=name, reward=always_trains) for name in choices("scheme")]
    assert {row["mismatch/max_abs"] for run in runs for row in run.metrics} == {0}
    assert len(set(map(weights, runs))) == 5


@pytest.mark.parametrize("name", ["objective", "correction", "optimizer"])
def test_each_choice_reaches_the_update(often_ending, tmp_path, name):
    """A bf16 learner on 4-bit rollouts, with several large updates, is where every formula differs."""
    shared = {"scheme": "w4a8", "learner": "bf16", "objective": "grpo", "steps": 1, "updates_per_step": 3, "lr": 0.01}
    shared |= {"reward": reward("low_tokens"), "samples_per_prompt": 16, "max_grad_norm": math.inf}
    shared |= {"scale_rule": "absmax", "head_scheme": "w4a8", "temperature": 0.4}
    runs = [train(often_ending, tmp_path / choice, **shared | {name: choice}) for choice in choices(name)]
    assert len(set(map(weights, runs))) == len(runs)
    assert all(run.metrics[0]["mismatch/max_abs"] > 0 and run.metrics[0]["mismatch/kl"] > 0 for run in runs)


@pytest.mark.parametrize(("every", "expected"), [(0, [0, 5]), (2, [0, 2, 4, 5])])
def test_evaluation_runs_first_last_and_when_due(tiny_model, tmp_path, every, expected):
    evaluation = {"eval_data": HELD_OUT, "eval_every": every, "eval_samples": 16}
    run = train(tiny_model(), tmp_path, steps=5, reward=reward("low_tokens"), lr=0.01, **evaluation)
    assert evaluated_steps(run) == expected
    assert "eval_temperature = 1.0" in (run.path / "config.toml").read_text()

    def mean_reward(model):
        rollouts = qarl.load(model).generate([row["question"] for row in HELD_OUT], samples=16, max_new_tokens=6)
        return fmean(low_tokens([rollout.token_ids for rollout in rollouts]))

    # The first evaluation is of the untrained weights, and the last is of the final ones.
    first, last = run.metrics[0]["eval/held-out/reward"], run.metrics[-1]["eval/held-out/reward"]
    assert (first, last) == pytest.approx((mean_reward(tiny_model()), mean_reward(run)))
    assert first != last


def test_evaluation_does_not_change_training(tiny_model, tmp_path, plain):
    evaluation = {"eval_data": HELD_OUT, "eval_every": 1, "eval_temperature": 1}
    assert weights(train(tiny_model(), tmp_path, temperature=0.6, updates_per_step=2, **evaluation)) == weights(plain)
    assert evaluated_steps(plain) == []


def test_an_epoch_shows_each_problem_once(tiny_model, tmp_path):
    run = train(tiny_model(), tmp_path, steps=None, epochs=1.1, prompts_per_step=4)
    assert [row["step"] for row in run.metrics] == [1, 2, 3]
    assert sorted(row["prompt"] for row in responses(run)[:32:4]) == [row["question"] for row in PROBLEMS]
    with pytest.raises(qarl.QarlError, match="already done 3 steps"):
        train(tiny_model(), tmp_path, steps=None, epochs=1, prompts_per_step=4)


def test_a_callback_sees_each_line_and_can_end_the_run(tiny_model, tmp_path):
    seen = []

    def until_two(row):
        seen.append(row)
        return row["step"] == 2

    run = train(tiny_model(), tmp_path / "ended", steps=9, eval_data=HELD_OUT, callback=until_two)
    assert seen[0] == run.metrics[1] and len(seen) == 2
    assert evaluated_steps(run) == [0, 2]
    assert weights(run) == weights(train(tiny_model(), tmp_path / "short"))


def test_dynamic_sampling_replaces_groups_that_teach_nothing(tiny_model, tmp_path):
    shared = {"reward": reward("parity_on_some"), "steps": 3, "samples_per_prompt": 8}
    static = train(tiny_model(), tmp_path / "static", **shared)
    dynamic = train(tiny_model(), tmp_path / "dynamic", dynamic_sampling=True, **shared)
    assert {row["groups/sampled"] for row in static.metrics} == {2}
    assert min(row["tokens/trained"] for row in static.metrics) <= 8 * 6
    assert all(8 * 6 < row["tokens/trained"] <= 16 * 6 for row in dynamic.metrics)
    assert len({row["prompt"] for row in responses(dynamic)[:64]}) == 8


def test_dapo_resamples_a_bounded_number_of_times_unless_told_not_to(tiny_model, tmp_path):
    shared = {"reward": reward("constant"), "objective": "dapo", "steps": 1, "resample_rounds": 2}
    assert train(tiny_model(), tmp_path / "on", **shared).metrics[0]["groups/sampled"] == 6
    assert train(tiny_model(), tmp_path / "off", dynamic_sampling=False, **shared).metrics[0]["groups/sampled"] == 2


@pytest.mark.parametrize(("truncated", "cut_off"), [("keep", 0.5), ("zero", -0.5), ("mask", None)])
def test_truncation_and_the_overlong_penalty_set_the_reward(often_ending, tmp_path, truncated, cut_off):
    penalty = {"overlong_tokens": 4, "overlong_penalty": 0.5, "samples_per_prompt": 16}
    run = train(often_ending, tmp_path, reward=reward("one"), truncated=truncated, steps=1, **penalty)
    rows = responses(run)
    assert {row["finished"] for row in rows} == {True, False}
    for row in rows:
        assert row["reward"] == (1 - max(row["tokens"] - 2, 0) / 8 if row["finished"] else cut_off)
        assert row["reward"] is not None or row["advantage"] == 0
    counted = [row["reward"] for row in rows if row["reward"] is not None]
    assert run.metrics[0]["reward/mean"] == pytest.approx(sum(counted) / len(counted))


def test_equal_rewards_change_nothing_and_bring_one_warning(tiny_model, tmp_path, caplog):
    run = train(tiny_model(), tmp_path, reward=reward("constant"), steps=7, weight_decay=0.1)
    assert {(row["grad_norm"], row["weights/flipped"], row["mismatch/max_abs"]) for row in metrics(run)} == {
        (0, 0, None)
    }
    assert caplog.text.count("nothing to learn") == 1


@pytest.mark.parametrize(
    ("symptom", "advice"),
    [
        ({}, None),
        ({"groups/informative": 0}, "easier problems"),
        ({"groups/informative": 0, "response/truncated": 1}, "--max-new-tokens"),
        ({"band/dropped_later": 0.9}, "--tbpo-eps-high"),
        ({"updates/skipped": 1}, "not finite"),
        ({"weights/flipped": 0}, "--calibration auto"),
    ],
)
def test_each_symptom_gets_its_advice_once(caplog, symptom, advice):
    healthy = {"groups/informative": 0.5, "response/truncated": 0.1, "band/dropped_later": None, "weights/flipped": 0.1}
    adviser = Adviser()
    for step in range(1, 10):
        adviser.watch({"step": step, "updates/applied": 1, "updates/skipped": 0} | healthy | symptom)
    assert [advice in message for message in caplog.messages] == [True] * (advice is not None)


@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "w4a16", "fp8"])
@pytest.mark.parametrize("lr", [1e20, 1e38])
def test_a_diverged_run_stops_and_publishes_no_model(tiny_model, tmp_path, scheme, lr):
    with pytest.raises(qarl.QarlError, match=r"diverged.*--lr"):
        train(tiny_model(), tmp_path, lr=lr, scheme=scheme, steps=12, updates_per_step=2)
    assert not (tmp_path / "model").exists()


def test_a_run_whose_gradients_are_never_finite_stops(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Optimizer, "step", lambda *_: math.nan)
    with pytest.raises(qarl.QarlError, match="no gradient has been finite"):
        train(tiny_model(), tmp_path, steps=12)
    assert {row["grad_norm"] for row in metrics(tmp_path)} == {None}


def test_a_huge_model_is_refused_from_its_config_alone(tiny_model, tmp_path, monkeypatch):
    config = json.loads((tiny_model() / "config.json").read_text())
    config |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 32, "head_dim": 128}))
    monkeypatch.setattr(memory, "available_memory", lambda *_: 48 * 2**30)
    with pytest.raises(qarl.QarlError, match=r"needs about 1\d\d\.\d GiB.*48.0 GiB.*--lora-rank 16"):
        train(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for remedy in ({"lora_rank": 16}, {"memory_check": False}):
        with pytest.raises(qarl.QarlError, match="no tokenizer"):
            train(tmp_path, tmp_path / "out", **remedy)


def test_a_signal_during_the_first_evaluation_trains_nothing(tiny_model, tmp_path, monkeypatch):
    logits = Transformer.logits
    sent = []

    def interrupt_once(*arguments):
        if not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return logits(*arguments)

    monkeypatch.setattr(Transformer, "logits", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model(), tmp_path, eval_data=HELD_OUT)
    assert [row["step"] for row in metrics(tmp_path)] == [0]
    assert evaluated_steps(train(tiny_model(), tmp_path, eval_data=HELD_OUT)) == [0, 2]


def test_python_shows_notes_when_logging_is_not_set_up(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("qarl"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("qarl"), "handlers", [])
    train(tiny_model(), tmp_path, steps=1)
    captured = capsys.readouterr()
    assert "Prompt: question" in captured.err and not captured.out
    assert not logging.getLogger("qarl").handlers


def test_a_closure_is_a_reward_in_a_script_with_no_guard(tiny_model, tmp_path):
    script = f"""
        import qarl
        print("started")
        def make(scale):
            return lambda completion_ids, **_: [scale * (sum(ids) % 2) for ids in completion_ids]
        qarl.train(model={str(tiny_model())!r}, data="arithmetic", reward=["math", make(7)], steps=1, max_new_tokens=4)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "started\n"), result.stderr
    assert {0, 7} <= {row["reward"] for row in responses(tmp_path / "runs/default")}
    with pytest.raises(qarl.QarlError, match="was given from Python"):
        qarl.train(tmp_path / "runs/default/config.toml", out=tmp_path / "again")


@pytest.mark.parametrize("lr", [1e3, 1e6, 1e9])
def test_a_collapse_is_named_when_it_happens(tiny_model, tmp_path, caplog, lr):
    try:
        train(tiny_model(), tmp_path, lr=lr, steps=3, reward=reward("every_other"))
    except qarl.QarlError as error:
        assert "diverged at step" in str(error) and not (tmp_path / "model").exists()
    else:
        assert "collapsed at step 2" in caplog.text


@pytest.mark.parametrize(
    ("entropies", "collapses"),
    [([1.2, 1.0, 9.5], True), ([1.2, 1.0, 0.0], True), ([1.2 * 0.6**step for step in range(40)], False)],
)
def test_a_leap_of_entropy_is_a_collapse_and_a_steady_fall_is_not(caplog, entropies, collapses):
    healthy = {"groups/informative": 0.5, "band/dropped_later": None, "updates/applied": 1, "updates/skipped": 0}
    healthy |= {"weights/flipped": 0.1}
    adviser = Adviser()
    for step, entropy in enumerate(entropies, start=1):
        adviser.watch({"step": step, "entropy": entropy} | healthy)
    assert ["collapsed at step 3" in message for message in caplog.messages] == [True] * collapses


def test_a_finished_run_frees_its_learner_without_help_from_the_collector(tiny_model, tmp_path):
    def learners():
        return sum(type(each) is LearnerState for each in gc.get_objects())

    gc.collect()
    before = learners()
    gc.disable()
    try:
        train(tiny_model(), tmp_path, steps=1)
        assert learners() == before
    finally:
        gc.enable()
