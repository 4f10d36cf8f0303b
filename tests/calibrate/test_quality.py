"""Calibration brings the policy nearer to the model, and changes neither the model nor its gradient."""

import shutil
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from calibrate.outliers import PROMPT, logprobs
from learn.bench import Bench, assert_same_gradient

import qarl
from qarl.calibrate.feedback import round_with_feedback
from qarl.calibrate.smoothing import exact_exponents, smoothing_factors
from qarl.model.calibration import INPUT_FACTORS, OFFSETS
from qarl.quant.formats import SCALE_RULES, SCHEMES, dequantize, quantize, quantize_with_offsets

W4A16 = replace(SCHEMES["w4a16"], divisors=SCALE_RULES["search"], group=32)
BIASED_LLAMA = ("llama", {"attention_bias": True, "mlp_bias": True})
OTHER_FAMILIES = ["llama", "qwen3", "granite", "granitemoehybrid", "mistral", "smollm3", "phi3"]


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("qwen2", "w8a8"),
        ("qwen2", "w4a16"),
        ("qwen3_moe", "w8a8"),
        ("granitemoe", "w4a8"),
        ("olmo2", "w8a8"),
        ("gemma3_text", "w8a8"),
        ("qwen3_5_text", "w8a8"),
        ("qwen3_5_text", "w4a16"),
        ("qwen3_5_moe_text", "w4a8"),
        *(pytest.param(family, "w8a8", marks=pytest.mark.slow) for family in OTHER_FAMILIES),
    ],
)
def test_a_calibrated_policy_is_nearer_to_transformers(tiny_model, outlier_model, family, scheme):
    path = tiny_model(family) if scheme == "w4a16" else outlier_model(family)
    responses = [tiny.random_ids(100, seed) for seed in range(8)]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        expected = torch.cat([tiny.transformers_logprobs(model, PROMPT, response) for response in responses])

    def error(calibration):
        policy = qarl.load(path, scheme, calibration=calibration)
        ours = torch.cat([policy.logprobs(PROMPT, response) for response in responses])
        return (ours - expected).square().mean()

    assert error("auto") < 0.85 * error("none")


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    ("family", "changes"),
    [BIASED_LLAMA, ("qwen3", {}), ("granitemoe", {}), ("olmo2", {}), ("gemma3_text", {}), ("qwen3_5_moe_text", {})],
)
def test_factors_change_neither_the_outputs_nor_the_gradient(outlier_model, family, changes, lora_rank):
    """A bf16 learner has the sampler's factors and no codes, so it must compute what an uncalibrated one does."""
    settings = {"learner": "bf16", "objective": "grpo", "lora_rank": lora_rank, "backward": "float"}
    path = outlier_model(family, **changes)
    plain, calibrated = (Bench(path, calibration=choice, **settings) for choice in ("none", "auto"))
    factors = [each for key, each in calibrated.state.calibration.tensors.items() if key.endswith(INPUT_FACTORS)]
    assert all(each.max() > 1 for each in factors)

    rollouts = plain.rollouts()
    losses = []
    for bench in (plain, calibrated):
        # With B at 0, A would have no gradient. So small a B changes next to no bf16 weight.
        for name, parameter in bench.masters.parameters.items():
            if "lora_B" in name:
                parameter.data.fill_(1e-12)
        bench.state.requantize()
        losses.append(bench.update(rollouts, loss=lambda ours, *_: ours.sum())["loss"])
    assert losses[0] == losses[1]
    sizes = [parameter.numel() for parameter in plain.masters.parameters.values()]
    for ours, expected in zip(calibrated.gradients[0].split(sizes), plain.gradients[0].split(sizes), strict=True):
        assert_same_gradient(ours.double(), expected.double())


@pytest.mark.parametrize("settings", [{"scheme": "w8a8"}, {"scheme": "w4a8", "lora_rank": 2, "kl_coef": 0.1}])
def test_the_learner_starts_as_the_loaded_policy_and_stays_exact(outlier_model, settings):
    path = outlier_model("qwen3_moe")
    learner = qarl.Learner(path, calibration="auto", lr=1e-6, **settings)
    assert torch.equal(logprobs(learner.policy), logprobs(qarl.load(path, settings["scheme"], calibration="auto")))
    for seed in range(2):
        rollouts = learner.policy.generate([PROMPT], samples=2, max_new_tokens=6, seed=seed)
        assert learner.forward_backward(rollouts, [1.0, -1.0])["mismatch/max_abs"] == 0
        assert learner.optim_step(1e-5)["weights/flipped"] > 0


def test_feedback_lowers_the_error_only_where_held_out_inputs_show_it():
    """The first expert's inputs are correlated, the second's held-out ones are unlike the rest, the third has none."""
    torch.manual_seed(0)
    weight = torch.randn(3, 48, 96).bfloat16()
    plain = quantize(weight, W4A16)
    mixing = torch.randn(12, 96)
    seen, held_out, unseen = (torch.randn(300, 12) @ mixing for _ in range(3))
    inputs = [seen, seen, seen[:0]]
    checks = [held_out, torch.randn(300, 96), seen[:0]]
    scales, offsets = round_with_feedback(weight, plain, inputs, checks)

    fed_back = quantize_with_offsets(weight, scales, offsets, W4A16)
    before, after = ((unseen @ (dequantize(each) - weight)[0].T).norm() for each in (plain, fed_back))
    assert after < 0.5 * before
    assert torch.equal(dequantize(fed_back)[1:], dequantize(plain)[1:])


def test_factors_that_would_not_help_on_held_out_inputs_are_not_used():
    torch.manual_seed(0)
    weight, even = torch.randn(48, 96), torch.randn(200, 96)
    uneven = even * torch.where(torch.arange(96) == 5, 1000, 1)
    assert smoothing_factors(weight, uneven, uneven, SCHEMES["w8a8"], torch.arange(96))[5] > 1
    assert (smoothing_factors(weight, uneven, even, SCHEMES["w8a8"], torch.arange(96)) == 1).all()


def test_a_norm_of_one_plus_weight_takes_only_factors_that_leave_its_weight_on_a_grid_as_fine():
    weight = torch.tensor([31.0, 0.0, 0.0123, -0.875])
    allowed = exact_exponents(weight, offset=1.0)
    exponents = [torch.arange(-8, 9)[channel].tolist() for channel in allowed.T]
    # bf16 has 8 bits. 32 * 16 - 1 needs 9, as does 31.875 / 64 - 1. 1 / 2 - 1 is exact, but loses a step away from 0.
    assert exponents == [list(range(-3, 6)), [0], [0], list(range(-8, 1))]


def test_an_expert_that_saw_no_token_is_rounded_plainly(outlier_model):
    learner = qarl.Learner(outlier_model("qwen3_moe", tied_routers=True), "w4a8", calibration="auto")
    tensors, down = learner.state.calibration.tensors, "model.layers.0.mlp.experts.down_proj.weight"
    assert tensors[down + OFFSETS][0].any() and not tensors[down + OFFSETS][3].any()
    assert tensors[down + INPUT_FACTORS][0].max() > 1 and (tensors[down + INPUT_FACTORS][3] == 1).all()


def test_a_model_with_few_positions_and_a_template_that_fails_is_calibrated(outlier_model, tmp_path):
    path = shutil.copytree(outlier_model(), tmp_path / "model")
    tiny.make_tokenizer("{{ raise_exception('no') }}").save_pretrained(path)
    tiny.edit_json(path / "config.json", max_position_embeddings=8)
    assert qarl.load(path, calibration="auto").logprobs([1, 2], [3, 4]).isfinite().all()
