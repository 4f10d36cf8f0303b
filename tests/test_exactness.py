"""The exactness contract, on whole models: the learner's log-probs are the sampler's, in every bit."""

import random

import pytest
import torch
from backends import same_bits, threads
from engines import generate_with_scheduler
from tiny import each_family_with

import qarl
from qarl.kernels.delta import States
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters
from qarl.model.packing import response_logprobs
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import CACHE_FORMATS, SCHEMES
from qarl.quant.settings import QuantSettings
from qarl.sample.sampling import Sampling

PROMPTS = [list(range(3, 24)), [7], list(range(100, 116))]


def build(path, kernels, kv_cache="bf16", **quantization):
    folder = ModelFolder(path)
    masters = Masters(folder, kernels)
    plan = make_plan(folder.config, QuantSettings(**quantization))
    return quantized(folder.config, plan, kernels, masters, kv_cache), masters


def quantized(config, plan, kernels, masters, kv_cache="bf16"):
    """Its caches start as NaN, so that reading a slot that was never written shows."""
    model = Transformer(Weights.quantize(config, plan, kernels, masters), masters, kv_cache)
    for layer in model.layers:
        layer.mixer.new_cache = lambda size, new_cache=layer.mixer.new_cache: with_nan(new_cache(size))
    return model


def with_nan(cache):
    for tensor in [cache.recurrent, cache.tails] if isinstance(cache, States) else [cache]:
        tensor.fill_(torch.nan)
    return cache


def sample(model, tokens=6, temperature=0.6, samples=2, **settings):
    sampling = Sampling(samples=samples, max_new_tokens=tokens, temperature=temperature)
    return generate_with_scheduler(model, range(8), PROMPTS, sampling, **settings)


def learner_agrees(model, rollouts, temperature=0.6):
    logprobs = response_logprobs(model, rollouts, temperature)
    assert logprobs[0].requires_grad == torch.is_grad_enabled()
    return all(same_bits(ours, rollout.logprobs) for ours, rollout in zip(logprobs, rollouts, strict=True))


@pytest.mark.parametrize(("family", "scheme"), each_family_with(SCHEMES))
def test_every_scheme_and_family_is_exact_before_and_after_an_update(kernels, tiny_model, family, scheme):
    model, masters = build(tiny_model(family, tied_routers=True), kernels, scheme=scheme)
    before, _ = sample(model)
    assert learner_agrees(model, before)

    torch.cat(response_logprobs(model, before, 0.6)).sum().backward()
    for parameter in masters.parameters.values():
        parameter.data -= 0.01 * parameter.grad.sign()
    model = quantized(model.config, model.weights.plan, kernels, masters)
    assert not learner_agrees(model, before)
    assert learner_agrees(model, sample(model)[0])


@pytest.mark.parametrize("head", ["w8a8", "w4a8", "fp8"])
def test_a_quantized_head_is_exact(kernels, tiny_model, head):
    model, _ = build(tiny_model(), kernels, scheme="w4a8", head_scheme=head)
    assert model.head.weight.scheme.weights is SCHEMES[head].weights
    assert learner_agrees(model, sample(model)[0])


@pytest.mark.parametrize(
    ("family", "scheme", "kv_cache"),
    [("llama", "w8a8", "bf16"), ("granitemoe", "bf16", "bf16"), ("qwen3_moe", "w8a8", "int8")],
)
def test_scheduling_threads_and_packing_change_no_bit(kernels, tiny_model, family, scheme, kv_cache):
    model, _ = build(tiny_model(family, tied_routers=True), kernels, kv_cache, scheme=scheme)
    with threads(2):
        plain, _ = sample(model, 36, 1.3)
    seven_pages = 7.5 * model.config.bytes_per_page(CACHE_FORMATS[kv_cache]) / 2**30
    for count, settings in [(1, {"prefill_tokens": 5, "rollout_batch": 3}), (5, {"kv_cache_gib": seven_pages})]:
        with threads(count):
            rollouts, scheduler = sample(model, 36, 1.3, **settings)
        assert [rollout.token_ids for rollout in rollouts] == [rollout.token_ids for rollout in plain]
        assert all(same_bits(a.logprobs, b.logprobs) for a, b in zip(rollouts, plain, strict=True))
    assert scheduler.preemptions > 0

    assert learner_agrees(model, random.Random(0).sample(plain, len(plain)), 1.3)
    with torch.no_grad(), threads(5):
        assert learner_agrees(model, plain[1:2], 1.3)


def test_tied_routers_leave_an_expert_without_tokens_or_gradient(kernels, tiny_model):
    model, masters = build(tiny_model("qwen3_moe", tied_routers=True), kernels, scheme="w4a16")
    torch.cat(response_logprobs(model, sample(model)[0], 1.0)).sum().backward()
    grad = masters.parameters["model.layers.0.mlp.experts.up_proj.weight"].grad
    assert grad.flatten(1).any(1).tolist() == [True, True, True, False, True]


def test_a_kernel_that_depends_on_the_batch_is_caught(tiny_model, monkeypatch):
    kernels = select_kernels()
    model, _ = build(tiny_model(), kernels, scheme="w8a8")
    honest = kernels.rms_norm
    monkeypatch.setattr(kernels, "rms_norm", lambda x, weight, eps: honest(x, weight, eps * len(x)))
    assert not learner_agrees(model, sample(model)[0])


@pytest.mark.real_model
@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=[] if name in ("w8a8", "w4a16") else pytest.mark.slow) for name in SCHEMES]
)
@pytest.mark.parametrize("calibration", ["none", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_real_model_is_exact_through_the_public_interface(scheme, calibration):
    policy = qarl.load("HuggingFaceTB/SmolLM2-135M-Instruct", scheme=scheme, calibration=calibration)
    prompts = ["Name three rivers.", [{"role": "user", "content": "What is 12 + 30?"}], [1, 504, 3575]]
    with threads(2):
        rollouts = policy.generate(prompts, samples=2, max_new_tokens=20, temperature=0.6)
    for count, rollout in zip([1, 2, 5] * 2, rollouts, strict=True):
        with threads(count):
            assert same_bits(policy.logprobs(rollout.prompt_ids, rollout.token_ids, 0.6), rollout.logprobs)
