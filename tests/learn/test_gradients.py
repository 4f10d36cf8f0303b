"""The gradients of whole models, against autograd."""

import weakref
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from learn import straight_through
from tiny import FAMILIES, make_model, random_ids, transformers_logprobs
from torch.utils._python_dispatch import TorchDispatchMode

from qarl.kernels import lm_head
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.masters import Adapters, Masters
from qarl.model.packing import response_logprobs, response_states
from qarl.model.plan import make_plan
from qarl.model.saving import save_model
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import SCHEMES
from qarl.quant.settings import QuantSettings

TEMPERATURE = 0.7


def responses(*groups):
    """Of each group, the prompt's length and then its responses'."""
    return [
        SimpleNamespace(prompt_ids=random_ids(prompt, seed=prompt), token_ids=random_ids(length, seed=1000 + length))
        for prompt, *lengths in groups
        for length in lengths
    ]


RESPONSES = responses((7, 1, 18), (1, 5))


def loss(logprobs):
    """Every token has a weight of its own, so that no mistake cancels."""
    logprobs = torch.cat(logprobs)
    return logprobs @ torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))


def build(path, kernels, lora_rank=0, **quantization):
    folder = ModelFolder(path)
    masters = Adapters(folder, kernels, lora_rank, seed=0) if lora_rank else Masters(folder, kernels)
    plan = make_plan(folder.config, QuantSettings(**quantization))
    return Transformer(Weights.quantize(folder.config, plan, kernels, masters), masters), masters


def gradients(model, masters, batch=RESPONSES, recompute=False):
    for parameter in masters.parameters.values():
        parameter.grad.zero_()
    loss(response_logprobs(model, batch, TEMPERATURE, recompute)).backward()
    return {name: parameter.grad.cpu().clone() for name, parameter in masters.parameters.items()}


def leaves(masters):
    return {name: parameter.detach().cpu().clone().requires_grad_() for name, parameter in masters.parameters.items()}


def oracle_backward(model, weights, batch=RESPONSES):
    config, plan = model.config, model.weights.plan
    each = [straight_through.logprobs(config, plan, weights, r.prompt_ids, r.token_ids, TEMPERATURE) for r in batch]
    loss(each).backward()


def assert_close(ours, expected, tolerance=0.015):
    """A last bit can flip a code in one forward and not in the other, so a few weights get more room."""
    errors = {name: ((ours[name] - grad).norm() / grad.norm()).item() for name, grad in expected.items()}
    assert ours.keys() == expected.keys()
    assert {name: error for name, error in errors.items() if not error < 4 * tolerance} == {}
    assert median(errors.values()) < tolerance


def assert_matches_oracle(model, masters, batch=RESPONSES):
    oracle_backward(model, weights := leaves(masters), batch)
    assert_close(gradients(model, masters, batch), {name: leaf.grad for name, leaf in weights.items()})


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_every_scheme_has_the_straight_through_gradient(kernels, tiny_model, family, scheme):
    assert_matches_oracle(*build(tiny_model(family), kernels, scheme=scheme))


@pytest.mark.parametrize(
    ("family", "changes", "quantization"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"head_scheme": "w4a8"}),
        ("qwen3_moe", {"norm_topk_prob": False}, {"scheme": "w4a16", "unquantized": "layers.0"}),
    ],
)
def test_every_switch_has_the_straight_through_gradient(kernels, tiny_model, family, changes, quantization):
    assert_matches_oracle(*build(tiny_model(family, **changes), kernels, **quantization))


@pytest.mark.parametrize("lora_rank", [0, 3])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_backward_in_bf16_is_close_to_one_in_fp32(kernels, tiny_model, monkeypatch, family, lora_rank):
    """The hardware chooses between them, so each is run here whatever it is."""
    model, masters = build(tiny_model(family), kernels, lora_rank)
    for name in masters.parameters:
        if "lora_B" in name:
            masters.parameters[name].data.normal_(0, 0.1, generator=torch.Generator(kernels.device).manual_seed(0))
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        monkeypatch.setattr(kernels.gradients, "dtype", dtype)
        results.append(gradients(model, masters))
    assert_close(*results)


def test_long_groups_and_chunked_logits_have_the_same_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr(lm_head, "LOGITS_PER_CHUNK", 269 * 50)
    monkeypatch.setattr(lm_head, "LOGITS_KEPT", 269 * 100)
    batch = responses((270, 3, 30), (9, 200, 1, 300))
    assert_matches_oracle(*build(tiny_model(), select_kernels(), scheme="bf16"), batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_the_gradient_is_transformers(tiny_model, tmp_path, family):
    oracle = make_model(family)
    loss([transformers_logprobs(oracle, r.prompt_ids, r.token_ids, TEMPERATURE) for r in RESPONSES]).backward()
    ours = gradients(*build(tiny_model(family), select_kernels(), scheme="bf16"))
    # Saving and loading takes ours to transformers' names and shapes.
    save_model(tmp_path, ModelFolder(tiny_model(family)), ours.get, torch.float32)
    ours = dict(type(oracle).from_pretrained(tmp_path).named_parameters())
    assert_close(ours, {name: value.grad for name, value in oracle.named_parameters()}, 0.02)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_lora_starts_as_the_model_and_has_autograds_gradient(kernels, tiny_model, family):
    model, adapters = build(tiny_model(family), kernels, lora_rank=3)
    whole, masters = build(tiny_model(family), kernels)
    assert torch.equal(*(torch.cat(response_logprobs(each, RESPONSES, 1.0)) for each in (model, whole)))

    random = torch.Generator().manual_seed(0)
    for name in model.config.projections:
        b = adapters.parameters[f"{name}.lora_B.weight"]
        b.data.copy_(0.2 * torch.randn(b.shape, generator=random))
    model = Transformer(Weights.quantize(model.config, model.weights.plan, model.kernels, adapters), adapters)
    pairs, weights = leaves(adapters), leaves(masters)
    for name in model.config.projections:
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + (
            pairs[f"{name}.lora_B.weight"] @ pairs[f"{name}.lora_A.weight"]
        )
    oracle_backward(model, weights)
    assert_close(gradients(model, adapters), {name: leaf.grad for name, leaf in pairs.items()})


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
def test_recomputation_gives_the_same_gradient(kernels, tiny_model, family, lora_rank):
    built = build(tiny_model(family), kernels, lora_rank)
    torch.testing.assert_close(gradients(*built, recompute=True), gradients(*built), rtol=1e-5, atol=1e-5)


def test_zero_rows_of_weights_and_activations_give_finite_gradients(kernels, tiny_model):
    model, masters = build(tiny_model("qwen3"), kernels)
    masters.value("model.embed_tokens.weight")[RESPONSES[0].prompt_ids[0]] = 0
    masters.value("model.layers.0.mlp.up_proj.weight")[5] = 0
    model = Transformer(Weights.quantize(model.config, model.weights.plan, model.kernels, masters), masters)
    assert all(grad.isfinite().all() and grad.any() for grad in gradients(model, masters).values())


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it and are still alive."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    @property
    def now(self):
        return sum(self.live.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, self.now)
        return result


@pytest.mark.parametrize(("backward", "factor"), [("float", 3), ("auto", 2)])
def test_recomputation_keeps_far_less_for_the_backward(tiny_model, backward, factor):
    model, _ = build(tiny_model("qwen2", num_hidden_layers=8), select_kernels(backward=backward))
    kept = []
    for recompute in (False, True):
        with Memory() as memory:
            logprobs = response_logprobs(model, responses((4, 100)), 1.0, recompute)
        kept.append(memory.now)
        assert logprobs[0].requires_grad
    assert kept[1] < kept[0] / factor


@pytest.mark.parametrize(
    ("lengths", "shrink"), [([70, 90], 32), pytest.param([2048] * 8, 1, marks=pytest.mark.slow)], ids=["small", "full"]
)
def test_the_memory_of_logits_is_bounded_by_the_chunk_in_the_backward_too(tiny_model, monkeypatch, lengths, shrink):
    monkeypatch.setattr(lm_head, "LOGITS_PER_CHUNK", lm_head.LOGITS_PER_CHUNK // shrink)
    monkeypatch.setattr(lm_head, "LOGITS_KEPT", lm_head.LOGITS_KEPT // shrink)
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    path = tiny_model(vocab_size=151_936, max_position_embeddings=4096, **narrow)
    model, _ = build(path, select_kernels())
    with Memory() as memory:
        loss(response_logprobs(model, responses((3, *lengths)), 1.0)).backward()
    bound = 4 * (lm_head.LOGITS_KEPT + 3 * lm_head.LOGITS_PER_CHUNK + 2 * 8 * 151_936)
    assert 4 * lm_head.LOGITS_PER_CHUNK < memory.peak < bound < 151_936 * sum(lengths) * 4 / 3


@pytest.mark.parametrize("scheme", ["w8a8", "bf16"])
def test_the_cpus_auto_backward_keeps_less_than_the_float_one_for_a_close_gradient(tiny_model, scheme):
    path, batch = tiny_model("qwen2", num_hidden_layers=4), responses((4, 200))
    kept, results = [], []
    for backward in ("auto", "float"):
        model, masters = build(path, CpuKernels(backward=backward), scheme=scheme)
        with Memory() as memory:
            hidden = response_states(model, batch)
        kept.append(memory.now)
        del hidden
        results.append(gradients(model, masters, batch))
    assert kept[0] < (0.7 if scheme == "w8a8" else 0.9) * kept[1]
    # From int8 inputs, the weights' gradient is multiplied in 8 bits.
    assert_close(*results, 0.02 if scheme == "w8a8" else 0.01)


def test_a_norms_weight_of_zero_still_has_its_gradient(tiny_model):
    model, masters = build(tiny_model(), CpuKernels(), scheme="bf16")
    masters.value("model.layers.0.input_layernorm.weight")[::2] = 0
    model = Transformer(Weights.quantize(model.config, model.weights.plan, model.kernels, masters), masters)
    assert_matches_oracle(model, masters)
