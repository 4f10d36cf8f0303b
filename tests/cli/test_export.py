import errno
import json
import shutil
import weakref

import pytest
import tiny
import torch
import transformers
from backends import same_bits
from safetensors.torch import load_file

import qarl
from qarl.cli import main
from qarl.export.checkpoint import CheckpointModel
from qarl.model import saving
from qarl.model.folder import ModelFolder
from qarl.model.layouts import pieces
from qarl.quant.dither import dither
from qarl.quant.formats import QuantizedWeight, dequantize
from qarl.training.evaluator import Evaluator
from qarl.training.run import TrainingRun

SCHEMES = ["bf16", "w8a8", "w4a8", "w4a16", "fp8"]
PROMPT, RESPONSE = list(range(40, 52)), list(range(70, 110))


def export(model, out, format, *flags):
    assert main(["export", str(model), "--out", str(out), "--format", format, *map(str, flags)]) == 0
    return out


def train(model, out, **settings):
    """A run, and its sampler as it was after the last step."""
    live = []

    def alternating(completions, **_):
        """Local, so that its worker need not import this module and torch."""
        return [index % 2 for index in range(len(completions))]

    with pytest.MonkeyPatch.context() as patch:
        write = TrainingRun._write_model
        patch.setattr(TrainingRun, "_write_model", lambda run, out: live.append(run._state) or write(run, out))
        small = {"steps": 2, "prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 4, "lr": 0.01}
        run = qarl.train(model=model, data="arithmetic", reward=alternating, out=out, **small | settings)
    assert any(row["grad_norm"] for row in run.metrics)
    return run.path, live[0].sampler_model()


@pytest.fixture(scope="module")
def dense_run(tiny_model, tmp_path_factory):
    settings = {"scheme": "w4a16", "group_size": 16, "unquantized": "layers.0.self_attn", "head_scheme": "w8a8"}
    return train(tiny_model("llama"), tmp_path_factory.mktemp("dense"), **settings)


def unpacked(model):
    """Each matrix as the sampler's kernels hold it."""
    for layer in model.weights.linears.values():
        whole = model.kernels.unpack(layer.weight)
        for name, rows in layer.outputs.items():
            scales = None if whole.scales is None else whole.scales[..., rows, :]
            yield name, QuantizedWeight(whole.codes[..., rows, :], scales, whole.scheme)


def load(folder):
    """With transformers and the library, which decompresses at the first forward."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model, tiny.transformers_logprobs(model, PROMPT, RESPONSE)


def assert_same_weights(theirs, ours):
    for name, weight in unpacked(ours):
        if name == ours.config.head:
            found = theirs.lm_head.weight
        else:
            [piece] = pieces(f"{name}.weight", ours.config.shapes, ours.config.layouts.in_memory)
            found = theirs.get_parameter(piece.stored)[piece.stored_part]
        assert torch.equal(found, dequantize(weight, torch.bfloat16)), name
    assert same_bits(theirs.model.embed_tokens.weight, ours.weights.embedding)


def check_export(model, out, scheme, **settings):
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    theirs, logprobs = load(export(model, out, "compressed-tensors", "--scheme", scheme, *flags))
    policy = qarl.load(model, scheme, **settings)
    assert_same_weights(theirs, policy._model())
    return (logprobs - policy.logprobs(PROMPT, RESPONSE)).abs().mean()


@pytest.mark.parametrize(("family", "scheme"), tiny.each_family_with(SCHEMES, shift=3))
def test_transformers_loads_our_weights(tiny_model, tmp_path, family, scheme):
    gap = check_export(tiny_model(family), tmp_path / "out", scheme)
    assert gap < (0.08 if scheme in ("bf16", "w4a16") else 0.2)


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        ("qwen2", "w8a8", {"head_scheme": "w4a16", "unquantized": "down_proj"}),
        ("qwen3", "w4a8", {"head_scheme": "fp8", "group_size": 8, "scale_rule": "absmax"}),
        ("qwen3_moe", "w4a16", {"unquantized": "layers.0"}),
        ("qwen3_moe", "w8a8", {"unquantized": "down_proj", "head_scheme": "w4a16"}),
        ("qwen3_moe", "w4a8", {"unquantized": "experts"}),
        ("qwen3_moe", "fp8", {"unquantized": "layers.1.mlp"}),
        ("qwen3_moe", "bf16", {"head_scheme": "w8a8"}),
        ("granitemoe", "w4a16", {"unquantized": "layers.1", "head_scheme": "w8a8"}),
        ("granitemoe", "w8a8", {"unquantized": "self_attn"}),
        ("granitemoehybrid", "w4a16", {"unquantized": "layers.1.mlp"}),
        ("phi3", "w8a8", {"unquantized": "layers.0.self_attn"}),
    ],
)
def test_transformers_loads_mixed_schemes(tiny_model, tmp_path, family, scheme, settings):
    assert check_export(tiny_model(family), tmp_path / "out", scheme, **settings) < 0.2


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("calibration", ["none", pytest.param("auto", marks=pytest.mark.slow)])
def test_transformers_agrees_with_us_on_a_real_model_in_w4a16(tmp_path, calibration):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = ["--scheme", "w4a16", "--calibration", calibration]
    theirs, _ = load(export(name, tmp_path / "out", "compressed-tensors", *flags))
    policy = qarl.load(name, "w4a16", calibration=calibration, kv_cache="bf16")
    assert_same_weights(theirs, policy._model())
    gaps = []
    for rollout in policy.generate(["What is 17 + 25? Explain.", "Why is the sky blue?"], 1, 32):
        with torch.no_grad():
            gaps.append(tiny.transformers_logprobs(theirs, rollout.prompt_ids, rollout.token_ids) - rollout.logprobs)
    gap = torch.cat(gaps).abs()
    print(f"mean gap {gap.mean():.4f} over {len(gap)} tokens")
    assert gap.mean() < 0.08


def stored_names(config, name):
    layer, _, kind = name.partition(".mlp.experts.")
    if not kind:
        return {"lm_head.weight" if name == config.head else f"{name}.weight": ...}
    block = "block_sparse_moe" if config.model_type == "granitemoe" else "mlp"
    num_experts = config.projections[name][0]
    return {f"{layer}.{block}.experts.{index}.{kind}.weight": index for index in range(num_experts)}


def assert_same_codes(folder, model):
    """Reads the files by the format's description, without the library."""
    stored = load_file(folder / "model.safetensors")
    for name, weight in unpacked(model):
        if weight.scales is None:
            continue
        for key, part in stored_names(model.config, name).items():
            if key in stored:
                codes = stored[key].float()
            else:
                codes = ((stored[f"{key}_packed"][..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8.0
                assert stored[f"{key}_shape"].tolist() == list(codes.shape)
            assert torch.equal(codes, weight.unscaled()[part]), key
            assert same_bits(stored[f"{key}_scale"], weight.scales[part]), key


def test_a_run_exports_the_codes_of_its_live_sampler(dense_run, tmp_path):
    run, live = dense_run
    out = export(run, tmp_path / "out", "compressed-tensors")
    assert_same_codes(out, live)
    theirs, _ = load(out)
    assert_same_weights(theirs, live)
    assert not theirs.config.tie_word_embeddings


@pytest.mark.parametrize("scheme", SCHEMES[1:])
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_plain_experts_are_codes_in_the_schemes_usual_format(tiny_model, tmp_path, family, scheme):
    out = export(tiny_model(family), tmp_path / "out", "compressed-tensors", "--scheme", scheme, "--plain-experts")
    assert_same_codes(out, qarl.load(tiny_model(family), scheme)._model())
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config["format"] == {"w4a16": "pack-quantized", "fp8": "float-quantized"}.get(scheme, "int-quantized")


@pytest.mark.parametrize(("scheme", "top"), [("w8a8", 127), ("w4a16", 7.5), ("fp8", 448)])
def test_weights_half_way_between_two_codes_round_as_they_did_in_training(tmp_path, scheme, top):
    model = tiny.make_model("llama").requires_grad_(False)
    weight = model.model.layers[0].mlp.down_proj.weight
    halves = torch.tensor([17.0, 19, -21, 23] if scheme == "fp8" else [0.5, 1.5, -2.5, 3.5])
    # In fp32 they lie just off the half-way point, and the rounding to bf16 puts them on it.
    weight[:] = halves.repeat(40) * (1 + 2**-12) / 256
    weight[:, ::32] = top / 256
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    settings = {"scheme": scheme, "calibration": "none", "scale_rule": "absmax"}
    run, live = train(tmp_path / "model", tmp_path / "run", lr=1e-7, steps=1, **settings)
    codes = dict(unpacked(live))["model.layers.0.mlp.down_proj"].unscaled()
    assert codes[0, 4:8].tolist() == ([16, 20, -20, 24] if scheme == "fp8" else [0, 2, -2, 4])
    assert_same_codes(export(run, tmp_path / "out", "compressed-tensors"), live)


def test_hf_is_the_masters_in_bf16_with_the_tokenizer_and_quantizes_to_the_same_codes(dense_run, tmp_path, capsys):
    run, _ = dense_run
    out = export(run, tmp_path / "new" / "out", "hf", "--json")
    assert json.loads(capsys.readouterr().out)["files"] == sorted(path.name for path in out.iterdir())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    masters = load_file(run / "model" / "model.safetensors")
    theirs, _ = load(out)
    assert all(same_bits(theirs.get_parameter(name), dither(value, name)) for name, value in masters.items())
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    # Neither of these schemes has a calibration of its own, which would depend on the weights that it was made on.
    for scheme in ("bf16", "fp8"):
        assert same_bits(*(qarl.load(model, scheme).logprobs(PROMPT, RESPONSE) for model in (out, run)))


@pytest.mark.parametrize("family", tiny.each_family(quick=["qwen3_moe", "granitemoe", "phi3"]))
def test_peft_and_qarl_load_the_adapter_as_the_merged_model(tiny_model, tmp_path, family):
    from peft import AutoPeftModelForCausalLM

    # One dense layer beside the experts, whose projections have the same names.
    base = tiny_model(family, decoder_sparse_step=2) if family == "qwen3_moe" else tiny_model(family)
    run, live = train(base, tmp_path / "run", lora_rank=3)
    adapted = AutoPeftModelForCausalLM.from_pretrained(export(run, tmp_path / "adapter", "peft"))
    with torch.no_grad():
        logprobs = tiny.transformers_logprobs(adapted, PROMPT, RESPONSE)
    merged, expected = load(run / "model")
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert (logprobs - load(base)[1]).abs().max() > 0.01
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())
    assert_same_weights(load(export(run, tmp_path / "codes", "compressed-tensors"))[0], live)

    read_back, trained = ModelFolder(tmp_path / "adapter"), ModelFolder(run)
    for name in trained.config.shapes:
        torch.testing.assert_close(read_back.value(name), trained.value(name))


def stored(folder):
    [file] = folder.glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 0), ("granitemoe", 0), ("qwen2", 2), ("qwen3_moe", 2)])
def test_a_checkpoint_exports_what_a_run_that_ends_there_does(tiny_model, tmp_path, family, lora_rank):
    settings = {"lora_rank": lora_rank, "save_every": 1, "keep_checkpoints": 3}
    short, _ = train(tiny_model(family), tmp_path / "short", **settings)
    long, _ = train(tiny_model(family), tmp_path / "long", steps=3, **settings)
    unfinished = shutil.copytree(long, tmp_path / "unfinished", ignore=shutil.ignore_patterns("model"))
    for format in ["hf", "compressed-tensors", *["peft"] * bool(lora_rank)]:
        outs = (tmp_path / f"{format}-{number}" for number in range(5))
        early, late = (stored(export(run, next(outs), format)) for run in (short, long))
        assert early != late
        for run, choice, expected in [(long, 2, early), (unfinished, "000002", early), (unfinished, "last", late)]:
            assert stored(export(run, next(outs), format, "--checkpoint", choice)) == expected


def test_the_best_checkpoint_is_the_one_with_the_best_evaluation(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Evaluator, "score", lambda _, metrics: -abs(metrics["step"] - 2))
    run, _ = train(tiny_model("llama"), tmp_path / "run", steps=5, save_every=1, keep_checkpoints=1)
    best, second = (export(run, tmp_path / name, "hf", "--checkpoint", name) for name in ("best", "2"))
    assert "checkpoint of step 5" not in capsys.readouterr().err
    assert stored(best) == stored(second)
    (run / "checkpoints/step-000002/checkpoint.json").write_text("{")
    export(run, tmp_path / "other", "hf", "--checkpoint", "best")
    assert "step-000002 is damaged" in capsys.readouterr().err


def test_a_checkpoint_that_is_pruned_during_its_export_is_named(dense_run, tmp_path, monkeypatch, capsys):
    run, value = shutil.copytree(dense_run[0], tmp_path / "run"), CheckpointModel.value

    def pruning(self, name):
        result = value(self, name)
        shutil.rmtree(run / "checkpoints")
        return result

    monkeypatch.setattr(CheckpointModel, "value", pruning)
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--checkpoint", "last"]) == 2
    assert "removed while it was read" in capsys.readouterr().err


def test_a_checkpoint_of_another_model_is_refused(tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    run, _ = train(base, tmp_path / "run")
    shutil.rmtree(run / "model")
    shutil.copytree(tiny_model("qwen3_moe"), base, dirs_exist_ok=True)
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--checkpoint", "last"]) == 2
    assert "does not fit this model" in capsys.readouterr().err


@pytest.mark.parametrize("format", ["hf", "compressed-tensors"])
def test_adapters_are_merged_only_into_the_weights_that_they_were_trained_on(tiny_model, tmp_path, capsys, format):
    base, _ = train(tiny_model("llama"), tmp_path / "base")
    run, _ = train(base, tmp_path / "run", lora_rank=2)
    command = ["export", str(run), "--out", str(tmp_path / "out"), "--format", format, "--checkpoint", "last"]
    train(tiny_model("llama"), base, steps=3)
    assert main(command) == 2
    assert "changed after the run began" in capsys.readouterr().err
    shutil.rmtree(base)
    assert main(command) == 2
    assert "needs the --model that its run began with" in capsys.readouterr().err
    export(run, tmp_path / "out", "peft")


def test_a_run_before_its_first_checkpoint_is_told_to_wait(dense_run, tmp_path, capsys):
    run = shutil.copytree(dense_run[0], tmp_path / "run", ignore=shutil.ignore_patterns("model", "checkpoints"))
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--checkpoint", "last"]) == 2
    assert "has no checkpoint yet" in capsys.readouterr().err


def test_a_damaged_checkpoint_gives_no_adapter_and_is_left_alone(tiny_model, tmp_path, capsys):
    run, _ = train(tiny_model("llama"), tmp_path / "run", lora_rank=2)
    shard = max(run.glob("checkpoints/*/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--format", "peft"]) == 2
    assert "damaged" in capsys.readouterr().err
    assert shard.exists()


def test_weights_are_read_one_by_one_and_shards_load(tiny_model, tmp_path, monkeypatch):
    read, held, value = [], [], ModelFolder.value

    def watched(self, name):
        held.append(sum(each() is not None for each in read))
        read.append(weakref.ref(result := value(self, name).bfloat16()))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(ModelFolder, "value", watched)
        patch.setattr(saving, "SHARD_BYTES", 1)
        out = export(tiny_model("qwen2"), tmp_path / "out", "compressed-tensors", "--scheme", "w4a16")
    assert max(held) <= 3 < len(held)
    assert_same_weights(load(out)[0], qarl.load(tiny_model("qwen2"), "w4a16")._model())


def test_another_scheme_than_the_runs_is_exported_with_a_warning(dense_run, tmp_path, capsys):
    export(dense_run[0], tmp_path / "same", "compressed-tensors", "--scheme", "w4a16")
    assert "warning" not in capsys.readouterr().err
    export(dense_run[0], tmp_path / "other", "compressed-tensors", "--scheme", "fp8")
    assert "not the codes that it trained" in capsys.readouterr().err


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --out run", "holds other files"),
        ("run --out run/model", "holds other files"),
        ("run --out run/config.toml", "is a file"),
        ("run --out run/config.toml/inner", "cannot write"),
        ("run --out new --format onnx", "invalid choice"),
        ("run --out new --format gguf", "cannot hold groups of 16. Use --format compressed-tensors"),
        ("run --out new --format gguf --plain-experts", "--plain-experts applies only"),
        ("run --out new --format peft", "--lora-rank"),
        ("run --out new --format hf --scheme fp8", "--scheme applies only"),
        ("run --out new --format compressed-tensors --group-size 64", "do not divide"),
        ("run/model --out new/inner --format compressed-tensors", "give --scheme"),
        ("run --out new --checkpoint 1", "no checkpoint 1. Give --checkpoint one of: last, 2."),
        ("run --out new --checkpoint best", "was not evaluated"),
        ("run/model --out new --checkpoint last", "not a run folder"),
        ("./absent --out new", "no model folder"),
    ],
)
def test_a_refusal_changes_nothing(dense_run, tmp_path, monkeypatch, capsys, arguments, message):
    shutil.copytree(dense_run[0], tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert main(["export", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("failure", "status"), [(OSError(errno.ENOSPC, "No space"), 2), (KeyboardInterrupt(), 130)])
def test_a_failed_export_leaves_nothing_and_can_be_repeated(dense_run, tmp_path, monkeypatch, exists, failure, status):
    def fail(*_):
        raise failure

    out = tmp_path if exists else tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(saving.shutil, "copyfile", fail)
        assert main(["export", str(dense_run[0]), "--out", str(out)]) == status
    assert not contents(tmp_path)
    assert ModelFolder(export(dense_run[0], out, "hf")).config == ModelFolder(dense_run[0]).config
    assert not list(tmp_path.rglob("*.partial"))
