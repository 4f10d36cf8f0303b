"""What a GGUF file holds, as the gguf library and transformers read it."""

import errno
import shutil

import gguf
import pytest
import tiny
import torch
import transformers
from cli.test_export import PROMPT, RESPONSE, contents, export, train, unpacked
from safetensors.torch import load_file, save_file

import qarl
from qarl.cli import main
from qarl.export.gguf.blocks import fp16_is_enough
from qarl.model.folder import ModelFolder
from qarl.quant.formats import dequantize

TYPES = {"int8": "Q8_0", "int4": "Q4_0", "bf16": "BF16"}
DOWN = "model.layers.0.mlp.down_proj"


def read(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {tensor.name: tensor for tensor in reader.tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def codes(tensor):
    """The values that the blocks have once every scale is 1."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    data = torch.tensor(tensor.data)
    data.view(-1, block_bytes)[:, :2] = torch.ones(1, dtype=torch.float16).view(torch.uint8)
    return torch.tensor(gguf.dequantize(data.numpy(), tensor.tensor_type))


def rows_in_the_file(model, name, num_rows):
    if model.config.model_type.startswith("qwen") or not name.endswith(("q_proj", "k_proj")):
        return list(range(num_rows))
    size = model.config.layers[0].mixer.heads.head_dim
    return [row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(num_rows)]


def assert_same_codes(folder, model):
    tensors = read(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.config.layers))
    for name, weight in unpacked(model):
        if name == model.config.head:
            tensor = tensors.get("output.weight", tensors["token_embd.weight"])
        else:
            tensor = tensors[f"{names.get_name(name)}.weight"]
        rows = rows_in_the_file(model, name, weight.shape[-2])
        assert torch.equal(values(tensor), dequantize(weight)[..., rows, :]), name
        if name in model.weights.plan:
            assert tensor.tensor_type.name == TYPES[weight.scheme.weights.name], name
        if weight.scales is not None:
            assert torch.equal(codes(tensor), weight.unscaled()[..., rows, :]), name
    assert torch.equal(values(tensors["token_embd.weight"]), model.weights.embedding.float())


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"scheme": "w8a8", "head_scheme": "w4a16", "unquantized": "layers.0.self_attn"}),
        ("granitemoe", {"hidden_size": 192}, {"scheme": "w4a8", "group_size": 64, "lora_rank": 2}),
    ],
)
def test_a_run_exports_the_codes_of_its_live_sampler(tiny_model, tmp_path, family, changes, settings):
    run, live = train(tiny_model(family, **changes), tmp_path / "run", **settings)
    final = export(run, tmp_path / "final", "gguf")
    assert [path.name for path in final.iterdir()] == ["model.gguf"]
    assert_same_codes(final, live)
    assert_same_codes(export(run, tmp_path / "last", "gguf", "--checkpoint", "last"), live)


@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "w4a16"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_model_exports_the_codes_of_its_policy(tiny_model, tmp_path, family, scheme):
    out = export(tiny_model(family), tmp_path / "out", "gguf", "--scheme", scheme)
    assert_same_codes(out, qarl.load(tiny_model(family), scheme)._model())


def test_a_tied_head_is_stored_once_unless_it_is_quantized(tiny_model, tmp_path):
    assert "output.weight" not in read(export(tiny_model("llama"), tmp_path / "tied", "gguf", "--scheme", "w8a8"))
    flags = ["--scheme", "w8a8", "--head-scheme", "w8a8"]
    assert "output.weight" in read(export(tiny_model("llama"), tmp_path / "apart", "gguf", *flags))


def read_back(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)


@torch.no_grad()
def test_transformers_reads_the_file_back_as_the_policy(tiny_model, tmp_path):
    model = tiny_model("llama", rope_parameters=None)
    theirs = read_back(export(model, tmp_path / "out", "gguf", "--scheme", "w4a16"))
    ours = qarl.load(model, "w4a16", kv_cache="bf16").logprobs(PROMPT, RESPONSE)
    assert (tiny.transformers_logprobs(theirs, PROMPT, RESPONSE) - ours).abs().mean() < 0.01


@pytest.mark.slow
@pytest.mark.real_model
@torch.no_grad()
def test_a_real_model_in_w4a16_is_small_and_reads_back_as_the_policy(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    out = export(name, tmp_path / "out", "gguf", "--scheme", "w4a16")
    assert (out / "model.gguf").stat().st_size <= 125 * 2**20
    theirs, gaps = read_back(out), []
    for rollout in qarl.load(name, "w4a16").generate(["What is 17 + 25? Explain.", "Why is the sky blue?"], 2, 32):
        gaps.append(tiny.transformers_logprobs(theirs, rollout.prompt_ids, rollout.token_ids) - rollout.logprobs)
    assert torch.cat(gaps).abs().mean() < 0.08


def export_with_rows_scaled(tiny_model, tmp_path, scheme, rows, factor):
    """One matrix of the file, and the policy's."""
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights[f"{DOWN}.weight"][rows] *= factor
    weights[f"{DOWN}.weight"][-1] = 0
    save_file(weights, model / "model.safetensors")
    out = export(model, tmp_path / "out", "gguf", "--scheme", scheme, "--calibration", "none")
    policy = qarl.load(model, scheme, calibration="none")
    return read(out)["blk.0.ffn_down.weight"], dict(unpacked(policy._model()))[DOWN]


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_nearly_unused_row_keeps_its_codes_though_its_scale_is_rounded(tiny_model, tmp_path, capsys, scheme):
    tensor, weight = export_with_rows_scaled(tiny_model, tmp_path, scheme, 3, 2.0**-16)
    assert torch.equal(codes(tensor), weight.unscaled())
    assert 0 < (values(tensor) - dequantize(weight)).abs().max() <= 127 * 2.0**-25
    assert "very small scales" in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "factor"), [(slice(None), 2.0**-20), (3, 2.0**30)])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_matrix_that_fp16_scales_would_change_is_stored_exactly(tiny_model, tmp_path, capsys, scheme, rows, factor):
    tensor, weight = export_with_rows_scaled(tiny_model, tmp_path, scheme, rows, factor)
    assert torch.equal(values(tensor), dequantize(weight))
    assert f"cannot hold the scales of {DOWN}" in capsys.readouterr().err


def test_a_row_that_smoothing_made_small_still_counts():
    scales = torch.tensor([[2.0**-12], [2.0**-12], [1.5 * 2.0**-24]]).bfloat16()
    assert fp16_is_enough(scales, 1.0)
    assert not fp16_is_enough(scales, torch.tensor([[1], [1], [2.0**-8]]))


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}
FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": None}


@pytest.mark.parametrize(
    ("family", "changes", "flags", "message"),
    [
        ("llama", {}, "--scheme fp8", "cannot hold fp8"),
        ("llama", {}, "--head-scheme fp8", "cannot hold fp8"),
        ("llama", {}, "--scheme w4a16 --group-size 16", "groups of 16"),
        ("llama", {"intermediate_size": 48}, "", "down_proj has 48 inputs"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8}}, "", "beta_fast"),
        ("qwen2", {"rope_parameters": tiny.FAMILIES["llama"]["rope_parameters"]}, "", "RoPE scaling llama3"),
        ("qwen2", {"head_dim": 32}, "", "a head_dim of its own"),
        ("qwen3", {"attention_bias": True}, "", "a bias in q_proj"),
        ("qwen3_moe", {"norm_topk_prob": False}, "", "norm_topk_prob"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "", "only some of its layers"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, "", "no experts"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "", "no RoPE in any layer"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "", "no_rope_layers"),
        ("gemma3_text", {}, "", "every 6th layer"),
        ("gemma3_text", SIX_LAYERS, "", "query_pre_attn_scalar other than 32"),
        (
            "gemma3_text",
            SIX_LAYERS
            | {"query_pre_attn_scalar": 32, "rope_parameters": {"sliding_attention": LINEAR, "full_attention": LINEAR}},
            "",
            "RoPE scaling in its sliding layers",
        ),
        ("qwen3_5_text", {}, "", "every 4th layer"),
        ("qwen3_5_text", {"layer_types": None}, "", "no attention layer"),
        ("qwen3_5_text", FOUR_LAYERS, "", "that differ"),
        ("qwen3_5_text", FOUR_LAYERS | {"linear_key_head_dim": 24}, "", "no multiple of 32"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_a_weight_is_read(
    tmp_path, capsys, family, changes, flags, message
):
    model = tiny.save(tmp_path / "model", family, **changes)
    (model / "model.safetensors").unlink()
    command = ["export", str(model), "--out", str(tmp_path / "out"), "--format", "gguf", "--scheme", "w8a8"]
    assert main([*command, *flags.split()]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Use --format compressed-tensors" in error
    assert list(tmp_path.iterdir()) == [model]


def test_a_family_without_an_architecture_is_refused(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("qarl.export.gguf.architectures.ARCHITECTURES", {})
    command = ["export", str(tiny_model("llama")), "--out", str(tmp_path), "--format", "gguf", "--scheme", "w8a8"]
    assert main(command) == 2
    assert "type llama have no GGUF export. Use --format compressed-tensors." in capsys.readouterr().err


def test_a_window_that_llama_cpp_lacks_becomes_the_context(tiny_model, tmp_path, capsys):
    out = export(tiny_model("mistral", sliding_window=100), tmp_path / "out", "gguf", "--scheme", "bf16")
    assert gguf.GGUFReader(out / "model.gguf").get_field("llama.context_length").contents() == 100
    assert "100 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(("failure", "status"), [(OSError(errno.ENOSPC, "No space"), 2), (KeyboardInterrupt(), 130)])
@pytest.mark.parametrize("step", [(ModelFolder, "value"), (gguf.GGUFWriter, "write_padding")])
def test_a_failed_export_leaves_nothing(tiny_model, tmp_path, monkeypatch, step, failure, status):
    def fail(*_):
        raise failure

    command = ["export", str(tiny_model("llama")), "--out", str(tmp_path), "--format", "gguf", "--scheme", "bf16"]
    monkeypatch.setattr(*step, fail)
    assert main(command) == status
    assert not contents(tmp_path)
