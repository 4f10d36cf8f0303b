"""Starting from a compressed-tensors checkpoint: our own export, and what the library itself writes."""

import copy
import json

import pytest
import tiny
import torch
from backends import same_bits
from safetensors.torch import load_file
from training.runs import train, weights

import qarl
from qarl.cli import main
from qarl.errors import QarlError
from qarl.export.folder import export
from qarl.model.folder import ModelFolder
from qarl.quant.dither import random_offsets
from qarl.quant.formats import SCHEMES, QuantizedWeight, dequantize, quantize
from qarl.quant.given_scales import quantize_to_scales

PROMPT, RESPONSE = tiny.random_ids(9), tiny.random_ids(30, seed=1)


def exported(model, out, plain_experts=False, **settings):
    export(str(model), out, "compressed-tensors", settings, plain_experts)
    return out


def score(model, **settings):
    return qarl.load(model, **settings).logprobs(PROMPT, RESPONSE)


def one_update(learner, lr):
    rollouts = learner.policy.generate([PROMPT], samples=2, max_new_tokens=6)
    return learner.forward_backward(rollouts, [1.0, -1.0]) | learner.optim_step(lr)


@pytest.mark.parametrize(
    ("family", "plain_experts", "settings"),
    [
        ("llama", False, {"scheme": "w8a8", "head_scheme": "w4a16"}),
        ("qwen2", False, {"scheme": "w4a8", "unquantized": "layers.0.self_attn", "group_size": 16}),
        ("qwen2", False, {"scheme": "bf16", "head_scheme": "fp8"}),
        ("qwen3", False, {"scheme": "w4a16", "calibration": "none", "kv_cache": "bf16"}),
        ("qwen3_moe", False, {"scheme": "w8a8", "unquantized": "layers.1.mlp"}),
        ("granitemoe", True, {"scheme": "fp8"}),
        ("granitemoehybrid", False, {"scheme": "w4a16"}),
    ],
)
def test_an_export_is_the_trained_policy_in_every_bit(tiny_model, tmp_path, family, plain_experts, settings):
    learner = qarl.Learner(tiny_model(family), **settings)
    one_update(learner, 1e-3)
    saved = learner.save(tmp_path / "saved")
    out = exported(saved, tmp_path / "out", plain_experts)
    for kv_cache in ("bf16", "int8"):
        expected = score(saved, kv_cache=kv_cache)
        for calibration in ("auto", "none"):
            assert same_bits(score(out, kv_cache=kv_cache, calibration=calibration), expected)
    assert same_bits(qarl.Learner(out).policy.logprobs(PROMPT, RESPONSE), learner.policy.logprobs(PROMPT, RESPONSE))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "fp8"])
def test_a_move_of_a_hundredth_of_a_step_arrives_on_average(scheme):
    values = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    start = quantize(values, SCHEMES[scheme])
    offsets = random_offsets(values, "name")

    def rounded(weight):
        return quantize_to_scales(weight, start.scales, offsets, start.scheme)

    assert torch.equal(rounded(dequantize(start)).unscaled(), start.unscaled())
    move = -0.01 * start.scales.float() * start.unscaled().sign()
    arrived = dequantize(rounded(dequantize(start) + move)) - dequantize(start)
    assert (arrived * move).sum() / move.square().sum() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("scheme", "settings"), [("w4a16", {"lora_rank": 2}), ("fp8", {"calibration": "none"})])
def test_a_run_goes_on_from_the_codes_and_resumes_and_exports_again(tiny_model, tmp_path, scheme, settings):
    start = exported(tiny_model(), tmp_path / "start", scheme=scheme, head_scheme="w8a8")
    whole = train(start, tmp_path / "whole", **settings)
    assert [row["mismatch/max_abs"] for row in whole.metrics] == [0, 0]
    assert 0 < whole.metrics[-1]["weights/flipped"] < 0.5
    train(start, tmp_path / "resumed", steps=1, **settings)
    assert weights(train(start, tmp_path / "resumed", **settings)) == weights(whole)

    again = exported(whole.path, tmp_path / "again")
    before, after = (load_file(folder / "model.safetensors") for folder in (start, again))
    assert all(torch.equal(before[name], after[name]) for name in before if name.endswith("_scale"))
    trained = score(whole)
    assert not same_bits(trained, score(start))
    assert same_bits(score(again), trained)
    assert same_bits(score(qarl.Learner(whole).save(tmp_path / "saved")), trained)
    assert (score(whole, head_scheme="w4a16") - trained).abs().mean() < 0.2


def test_small_updates_flip_codes_and_another_scheme_is_warned_of(tiny_model, tmp_path, caplog):
    start = exported(tiny_model(), tmp_path / "start", scheme="w4a16")
    assert one_update(qarl.Learner(start), 1e-5)["weights/flipped"] > 0
    assert one_update(qarl.Learner(start, calibration="none"), 1e-5)["weights/flipped"] == 0
    assert "rounded again" not in caplog.text
    assert (score(start, scheme="fp8") - score(start)).abs().mean() < 0.2
    assert "rounded again" in caplog.text


def made_by_the_library(out, preset, dtype=torch.bfloat16, ignore=("lm_head",), **changes):
    """Gives each quantized matrix as the library itself decompresses it."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny.make_model("qwen2").to(dtype).requires_grad_(False)
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups={"a": scheme}, ignore=ignore))
    expected = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scales)
            codes = library.quantize(module.weight, module.weight_scale, zero_points, scheme.weights)
            expected[name] = codes.float(), module.weight_scale.data.clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    tiny.make_tokenizer().save_pretrained(out)
    return expected


@pytest.mark.parametrize(
    ("preset", "dtype", "changes"),
    [
        ("W8A8", torch.bfloat16, {"ignore": ["lm_head", r"re:.*layers\.0\.mlp.*"]}),
        ("W4A16", torch.float16, {"group_size": 16, "actorder": "weight"}),
        ("W4A8", torch.float32, {"group_size": 32, "ignore": []}),
        ("FP8_DYNAMIC", torch.bfloat16, {}),
    ],
)
def test_the_librarys_own_checkpoints_keep_their_codes(tmp_path, caplog, preset, dtype, changes):
    expected = made_by_the_library(tmp_path, preset, dtype, **changes)
    model = qarl.load(tmp_path)._model()
    assert ("scales are rounded" in caplog.text) == (dtype is not torch.bfloat16)
    found = {}
    for linear in model.weights.linears.values():
        whole = model.kernels.unpack(linear.weight)
        for name, rows in linear.outputs.items() if whole.scales is not None else []:
            found[name] = whole.unscaled()[rows], whole.scales[rows]
    assert found.keys() == expected.keys()
    for name, (codes, scales) in expected.items():
        assert torch.equal(found[name][0], codes) and torch.equal(found[name][1], scales.bfloat16()), name


def test_sums_are_exact_with_the_code_that_only_other_libraries_use(kernels):
    """Activations of every size up to 127, against weights of -128."""
    codes = torch.full((16, 256), -128, dtype=torch.int8)
    weight = QuantizedWeight(
        codes.to(kernels.device), torch.ones(16, 1, device=kernels.device).bfloat16(), SCHEMES["w8a8"]
    )
    x = torch.arange(-520, 520)[:, None].add(torch.arange(256) % 8).div(8).floor()
    x[:, -1] = 127
    for rows in (x, *x.split(2)):
        sums = kernels.gemm(rows.to(kernels.device, torch.bfloat16), kernels.pack(weight), dtype=torch.float32)
        assert torch.equal(sums.cpu(), rows @ codes.float().T)


def test_one_of_three_fused_matrices_cannot_be_ignored(tmp_path):
    made_by_the_library(tmp_path, "W8A8", ignore=["lm_head", "re:.*k_proj"])
    with pytest.raises(QarlError, match=r"`ignore`.*all or none"):
        qarl.load(tmp_path)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        *[("quant_method", method, method) for method in ("gptq", "awq", "bitsandbytes", "fp8", "hqq")],
        ("format", "marlin-24", "marlin-24"),
        ("kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme"),
        ("sparsity_config", {"format": "sparse-bitmask"}, "sparsity_config"),
        ("transform_config", {"config_groups": {}}, "transform_config"),
        ("config_groups", [], "not valid"),
        ("weights.symmetric", False, "weights.symmetric"),
        ("weights.actorder", "group", "weights.actorder"),
        ("weights.strategy", "channel", "weights.strategy"),
        ("weights.num_bits", 3, "num_bits"),
        ("weights.group_size", 12, "group_size"),
        ("weights.group_size", 16, "not what quantization_config describes"),
        ("input_activations.dynamic", False, "input_activations.dynamic"),
        ("input_activations.symmetric", False, "input_activations.symmetric"),
        ("input_activations.type", "float", "input_activations"),
    ],
)
def test_what_is_not_a_scheme_of_ours_is_refused_by_name(w4a8, path, value, named):
    folder, original = w4a8
    config = copy.deepcopy(original)
    section, _, key = path.rpartition(".")
    (config["config_groups"]["group_0"][section] if section else config)[key] = value
    tiny.edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(QarlError, match=named):
        qarl.load(folder)


@pytest.fixture(scope="module")
def w4a8(tiny_model, tmp_path_factory):
    folder = exported(tiny_model(), tmp_path_factory.mktemp("w4a8"), scheme="w4a8", calibration="none")
    return folder, json.loads((folder / "config.json").read_text())["quantization_config"]


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for model in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(QarlError, match="GGUF format"):
            ModelFolder(model)


def test_mismatch_measures_the_checkpoints_own_codes(tiny_model, tmp_path, capsys):
    start = exported(tiny_model(), tmp_path / "start", scheme="w4a16")
    assert main(["mismatch", str(start), "--scheme", "w4a16", "--max-new-tokens", "4", "--json"]) == 0
    costs = json.loads(capsys.readouterr().out)["schemes"]["w4a16"]
    assert costs["kl_from_bf16"] == costs["kl_without_calibration"] < 2e-3
