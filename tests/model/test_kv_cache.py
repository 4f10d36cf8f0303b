"""`--kv-cache int8` on whole models: its accuracy with outlier keys, its size, and where the setting reaches."""

import json

import pytest
import tiny
import torch
from backends import same_bits, threads
from training.runs import PROBLEMS, train

import qarl
from qarl.cli import main
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters
from qarl.model.packing import response_logprobs
from qarl.model.plan import bf16_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.records import PAGE_SIZE, Sequence, pages_for
from qarl.training import memory
from qarl.training.recipes import resolve

TEXT = Sequence(tiny.random_ids(20), tiny.random_ids(60, seed=1))


def give_outlier_keys(attention):
    """One channel far larger than the rest, as in Qwen. The queries are small there, so the model stays sensible."""
    head_dim = attention.head_dim
    channel = head_dim // 2 - 1
    pair = [channel, channel + head_dim // 2]
    family = attention.config.model_type
    if family == "qwen3_5_text":
        # RoPE turns only the first 8 channels, so one outlier has a partner and the other has none.
        attention.k_norm.weight[[3, 20]] = 63
        attention.q_norm.weight[[3, 7, 20]] = 1 / 64 - 1
    elif family == "olmo2":
        attention.k_norm.weight.view(-1, head_dim)[:, channel] *= 64
        attention.q_norm.weight.view(-1, head_dim)[:, pair] /= 64
    elif family == "qwen3":
        attention.k_norm.weight[channel] *= 64
        attention.q_norm.weight[pair] /= 64
    else:
        # Only the second key head has it, and the last three query heads read that one.
        attention.k_proj.bias.view(-1, head_dim)[1, channel] = 100
        attention.q_proj.weight.unflatten(0, (-1, head_dim))[3:, pair] /= 64
        attention.q_proj.bias.view(-1, head_dim)[3:, pair] /= 64


@pytest.fixture(scope="module", params=["qwen2", "qwen3", "olmo2", "qwen3_5_text"])
def outlier_model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("outliers")
    model = tiny.make_model(request.param).requires_grad_(False)
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            give_outlier_keys(layer.self_attn)
    model.save_pretrained(path)
    tiny.make_tokenizer().save_pretrained(path)
    return path


def build(path, kv_cache):
    folder = ModelFolder(path)
    masters = Masters(folder, select_kernels())
    weights = Weights.quantize(folder.config, bf16_plan(folder.config), select_kernels(), masters)
    return Transformer(weights, masters, kv_cache)


def test_outlier_keys_cost_little_because_their_channels_are_balanced(outlier_model):
    expected = response_logprobs(build(outlier_model, "bf16"), [TEXT], 1.0)[0]

    def error(model):
        return (response_logprobs(model, [TEXT], 1.0)[0] - expected).abs().mean()

    model = build(outlier_model, "int8")
    balanced = error(model)
    for layer in model.layers:
        layer.mixer.balance = None
    assert 0 < balanced < 0.015
    assert balanced < error(model) / 5


def test_the_gradient_with_balanced_keys_is_near_that_of_the_bf16_cache(outlier_model):
    parameters = {}
    for kv_cache in ("bf16", "int8"):
        model = build(outlier_model, kv_cache)
        response_logprobs(model, [TEXT], 1.0)[0].sum().backward()
        parameters[kv_cache] = model.gradients.parameters
    for name, expected in parameters["bf16"].items():
        if name.endswith("proj.weight"):
            assert (parameters["int8"][name].grad - expected.grad).norm() < 0.1 * expected.grad.norm(), name


def test_balanced_keys_are_exact_between_policies_made_with_any_threads(outlier_model):
    with threads(1), torch.inference_mode():
        sampler = qarl.load(outlier_model, kv_cache="int8", prefill_tokens=7)
    with threads(5):
        scorer = qarl.load(outlier_model, kv_cache="int8")
    for rollout in sampler.generate([TEXT.prompt_ids], samples=2, max_new_tokens=20):
        assert same_bits(scorer.logprobs(rollout.prompt_ids, rollout.token_ids), rollout.logprobs)


def test_the_cache_takes_about_half_the_bytes_as_the_memory_estimate_says(tiny_model):
    path = tiny_model("qwen3", head_dim=64)
    run = {"model": path, "data": PROBLEMS, "out": "unused", "prompts_per_step": 1, "samples_per_prompt": 2}
    sizes = {}
    for kv_cache in ("bf16", "int8"):
        model = build(path, kv_cache)
        settings = resolve(None, run | {"kv_cache": kv_cache})
        pages = 1 + 2 * pages_for(settings.sampling.max_new_tokens)
        sizes[kv_cache] = sum(cache.nbytes for cache in model.new_caches(pages))
        assert memory._cache_bytes(model.config, settings, PAGE_SIZE, ranks=1) == sizes[kv_cache]
    assert sizes["int8"] < 0.52 * sizes["bf16"]


def score(model, scheme, **settings):
    return qarl.load(model, scheme, **settings).logprobs(TEXT.prompt_ids, TEXT.token_ids)


def cache_of(model, scheme):
    """The one cache that gives the default's bits."""
    default = score(model, scheme)
    [name] = [name for name in ("bf16", "int8") if same_bits(default, score(model, scheme, kv_cache=name))]
    return name


def test_the_default_is_int8_for_a_quantized_scheme(tiny_model):
    assert cache_of(tiny_model(), "w8a8") == "int8"
    assert cache_of(tiny_model(), "bf16") == "bf16"


@pytest.mark.parametrize(("family", "lora_rank", "kv_cache"), [("qwen2", 4, "bf16"), ("qwen3_moe", 0, "int8")])
def test_a_run_is_exact_and_hands_its_cache_on_to_quantized_schemes(tiny_model, tmp_path, family, lora_rank, kv_cache):
    model = tiny_model(family)
    train(model, tmp_path, kv_cache=kv_cache, lora_rank=lora_rank, steps=1)
    resumed = train(model, tmp_path, lora_rank=lora_rank, steps=2)
    assert [row["mismatch/max_abs"] for row in resumed.metrics] == [0, 0]
    assert cache_of(tmp_path, "fp8") == kv_cache
    assert cache_of(tmp_path, "bf16") == "bf16"


@pytest.mark.parametrize(("kind", "has_gap"), [("aligned", False), ("bf16", True)])
def test_only_an_aligned_learner_shares_the_samplers_cache(tiny_model, kind, has_gap):
    learner = qarl.Learner(tiny_model(), "bf16", kv_cache="int8", learner=kind)
    rollouts = learner.policy.generate([TEXT.prompt_ids], samples=2, max_new_tokens=4)
    metrics = learner.forward_backward(rollouts, [1.0, -1.0])
    assert (metrics["mismatch/max_abs"] > 0) == has_gap


def test_mismatch_measures_the_cache_against_the_bf16_one(tiny_model, capsys):
    flags = ["--scheme", "bf16", "--kv-cache", "int8", "--max-problems", "2", "--max-new-tokens", "8", "--json"]
    assert main(["mismatch", str(tiny_model()), *flags]) == 0
    row = json.loads(capsys.readouterr().out)["schemes"]["bf16"]
    assert row["aligned_learner"]["max_abs"] == 0
    assert row["kl_from_bf16"] > 0 and row["bf16_learner"]["max_abs"] > 0


def test_vllm_has_the_bf16_cache_and_refuses_int8():
    run = {"model": "unused", "data": PROBLEMS, "out": "unused", "sampler": "vllm", "vllm_url": "http://localhost:1"}
    assert resolve(None, run).to_store()["kv_cache"] == "bf16"
    with pytest.raises(qarl.QarlError, match="--kv-cache bf16"):
        resolve(None, run | {"kv_cache": "int8"})
