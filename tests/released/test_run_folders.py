"""Run folders that the release made still open, report, export and resume.

Another CPU may round a forward differently, so what passes through one is never compared bit for bit.
"""

import json
from pathlib import Path

import pytest
import torch
from released.program import command, json_of
from released.stored import FIXTURES, LR, RUNS, exported_digests, recorded, score
from training.runs import metrics, responses

import qarl
from qarl.run.shards import shard_reader

pytestmark = pytest.mark.usefixtures("among_fixtures")
each_run = pytest.mark.parametrize("run", RUNS)


def scheme_of(run):
    return run.split("-")[1]


def checkpoint_tensors(folder):
    tensors = {}
    for name, description in json.loads((folder / "checkpoint.json").read_text())["tensors"].items():
        dtype, bracket, shape = description.partition("[")
        tensors[name] = torch.empty(json.loads(bracket + shape), dtype=getattr(torch, dtype))
    shard_reader(folder)(tensors)
    return {name: tensor.double() for name, tensor in tensors.items()}


def assert_third_adamw_update(before, after):
    """Whatever the gradient was, the new state must follow from it and the stored state by AdamW's formulas."""
    names = [key.removeprefix("optimizer.").removesuffix(".exp_avg") for key in before if key.endswith(".exp_avg")]
    assert names
    for name in names:
        keys = [f"masters.{name}", f"optimizer.{name}.exp_avg", f"optimizer.{name}.exp_avg_sq"]
        old_weight, old_mean, old_square = (before[key] for key in keys)
        weight, mean, square = (after[key] for key in keys)
        gradient = (mean - 0.9 * old_mean) / 0.1
        torch.testing.assert_close(square, 0.999 * old_square + 0.001 * gradient**2, rtol=1e-3, atol=1e-12)
        direction = mean / (1 - 0.9**3) / ((square / (1 - 0.999**3)).sqrt() + 1e-8)
        torch.testing.assert_close(weight, old_weight - LR * direction, rtol=0, atol=1e-5)


@each_run
def test_a_run_loads_as_the_policy_that_it_trained(run):
    then = pytest.approx(recorded()["runs"][run]["logprobs"], abs=0.02)
    assert score(qarl.load(run, scheme_of(run))) == then
    assert score(qarl.load("moe" if "moe" in RUNS[run] else "dense", scheme_of(run))) != then


@each_run
def test_a_run_is_evaluated_with_its_own_settings(run):
    result = json_of(f"eval {run} --data sums.jsonl --reward reward.py:parity")
    assert (result["scheme"], result["max_new_tokens"]) == (scheme_of(run), 6)
    assert result["sets"]["sums"]["problems"] == 4


def test_a_run_repeats_its_own_evaluation():
    assert list(json_of("eval full-w8a8 --reward math")["sets"]) == ["sums"]


@each_run
def test_a_report_holds_the_responses_of_a_run(run):
    command("report", run)
    page = Path(run, "report.html").read_text("utf-8")
    assert all(row["prompt"] in page for row in responses(run))


@each_run
def test_a_run_exports_the_same_tensors(run):
    for format, digests in recorded()["runs"][run]["exports"].items():
        assert exported_digests(run, Path(format), format) == digests, format


@pytest.mark.parametrize("run", ["full-w8a8", "full-w4a16"])
def test_a_checkpoint_exports_the_codes_of_its_final_model(run):
    digests = exported_digests(run, Path("served"), "compressed-tensors", "--checkpoint", "last")
    assert digests == recorded()["runs"][run]["exports"]["compressed-tensors"]


@each_run
@pytest.mark.parametrize("source", ["flags", "config.toml"])
def test_a_run_resumes_where_it_stopped(run, source):
    settings = [*RUNS[run], "--out", run] if source == "flags" else [f"{run}/config.toml"]
    command("train", *settings, "--steps", 3)

    *earlier, third = metrics(run)
    assert earlier == metrics(FIXTURES / run)
    assert (third["step"], third["mismatch/max_abs"]) == (3, 0)
    prompts = [row["prompt"] for row in responses(run, step=3)]
    # The release's prompt may be only a part of today's, since it left a row's table out.
    assert all(old in new for old, new in zip(recorded()["runs"][run]["third prompts"], prompts, strict=True))
    before = checkpoint_tensors(FIXTURES / run / "checkpoints/step-000002")
    assert_third_adamw_update(before, checkpoint_tensors(Path(run, "checkpoints/step-000003")))


@each_run
def test_resuming_warns_only_where_the_data_is_now_read_differently(run, caplog):
    qarl.train(f"{run}/config.toml")
    warnings = [message for message in caplog.messages if "reads the training data" in message]
    assert ["table" in message for message in warnings] == [True] * ("table.jsonl" in RUNS[run])
