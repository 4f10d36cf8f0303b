"""The gated DeltaNet on every backend: against float64 and autograd, and in every bit however it is batched."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from backends import make, same_bits, slow_if_interpreted, threads
from torch.utils._python_dispatch import TorchDispatchMode

from qarl.kernels.autograd import Ops
from qarl.kernels.batch import TokenBatch
from qarl.kernels.delta import CHECKPOINT_TOKENS, DeltaHeads, DeltaWeights
from qarl.records import Segment, pages_for

ODD = DeltaHeads(2, 6, 10, 7, conv_size=4)
REAL = DeltaHeads(1, 2, 128, 128, conv_size=4)
# Wider than a strip of any backend, and no multiple of one.
RAGGED = DeltaHeads(1, 1, 37, 43, conv_size=2)
NO_TAIL = DeltaHeads(1, 1, 4, 4, conv_size=1)
EPS = 1e-6
NAMES = ["conv1d.weight", "A_log", "dt_bias", "norm.weight"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_weights(heads):
    """As a checkpoint has them. The first head remembers for hundreds of tokens, and the last for one or two."""
    rates = torch.linspace(-5, 0, heads.num_value_heads)
    convolution = torch.randn(heads.qkv_size, 1, heads.conv_size) / 2
    return [convolution, rates, torch.randn_like(rates), torch.randn(heads.value_dim)]


def random_inputs(heads, tokens):
    qkvz = torch.randn(tokens, heads.qkv_size + heads.value_size).bfloat16()
    return qkvz, torch.randn(tokens, 2 * heads.num_value_heads) * 2


def for_kernels(kernels, weights):
    convolution, *others = (each.to(kernels.device) for each in weights)
    return DeltaWeights("layer", convolution[:, 0].T.contiguous(), *others, EPS)


def exact(heads, qkvz, gates, convolution, a_log, dt_bias, norm_weight):
    """One whole sequence, in the type of its inputs."""
    qkv, z = qkvz.split([heads.qkv_size, heads.value_size], dim=1)
    mixed = F.silu(F.conv1d(F.pad(qkv.T, (heads.conv_size - 1, 0)), convolution, groups=heads.qkv_size)).T
    qk = mixed[:, : 2 * heads.key_size].unflatten(1, (-1, heads.key_dim))
    qk = qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads.num_value_heads // heads.num_key_heads, dim=1).chunk(2, dim=1)
    v = mixed[:, 2 * heads.key_size :].unflatten(1, (-1, heads.value_dim))
    b, a = gates.chunk(2, dim=1)
    log_decay = -a_log.exp() * F.softplus(a + dt_bias)

    # All tokens at once: the updates solve a triangular system, and each output adds up the decayed ones before it.
    q, k, v, beta, sums = (each.transpose(0, 1) for each in (q, k, v, b.sigmoid(), log_decay.cumsum(0)))
    decays = (sums[:, :, None] - sums[:, None, :]).tril().exp().tril()
    system = beta[..., None] * decays * (k @ k.mT)
    updates = torch.linalg.solve_triangular(system, beta[..., None] * v, upper=False, unitriangular=True)
    outputs = (decays * (q @ k.mT)) @ updates / heads.key_dim**0.5
    return F.rms_norm(outputs, [heads.value_dim], norm_weight, EPS).transpose(0, 1).flatten(1) * F.silu(z)


def segment(start, stop, prompt_length, state_from, state_to):
    return Segment([0] * (stop - start), start, prompt_length, [0] * (pages_for(stop) + 1), state_from, state_to)


def training_batch(kernels, groups):
    """The batch, and for each segment its rows and those of its whole sequence."""
    segments, rows = [], []
    end = 0
    for slot, (prompt_length, *lengths) in enumerate(groups, 1):
        prompt = list(range(end, end + prompt_length))
        end += prompt_length
        segments.append(segment(0, prompt_length, prompt_length, -1, slot))
        rows.append((prompt, prompt))
        for length in lengths:
            own = list(range(end, end + length))
            end += length
            segments.append(segment(prompt_length, prompt_length + length, prompt_length, slot, 0))
            rows.append((own, prompt + own))
    return TokenBatch.of(segments, kernels.device, groups), rows


def dirty_states(kernels, num_slots, heads):
    states = kernels.delta.new_states(num_slots, heads)
    states.recurrent.fill_(torch.nan)
    states.tails.fill_(torch.nan)
    return states


def train(kernels, heads, groups, inputs, weights, grad):
    """The result, and the gradients of the inputs and of the weights."""
    batch, _ = training_batch(kernels, groups)
    buffers = {f"layer.{name}": each.to(kernels.device) * 0 for name, each in zip(NAMES, weights, strict=True)}
    ops = Ops(kernels, SimpleNamespace(buffer=buffers.get))
    leaves = [each.to(kernels.device).detach().requires_grad_() for each in inputs]
    states = dirty_states(kernels, 1 + len(groups), heads)
    result = ops.gated_delta(*leaves, for_kernels(kernels, weights), batch, states, heads)
    # Other layers use the pool before the backward comes back to this one.
    states.recurrent.fill_(torch.nan)
    states.tails.fill_(torch.nan)
    grads = torch.autograd.grad(result, leaves, grad.to(kernels.device))
    return [each.detach().cpu() for each in (result, *grads, *buffers.values())]


def check_against_float64(kernels, heads, groups, inputs, weights):
    grad = torch.randn(len(inputs[0]), heads.value_size).bfloat16()
    result, *grads = train(kernels, heads, groups, inputs, weights, grad)

    leaves = [each.double().requires_grad_() for each in (*inputs, *weights)]
    qkvz, gates, *others = leaves
    parts = []
    for own, whole in training_batch(kernels, groups)[1]:
        parts.append(exact(heads, qkvz[whole], gates[whole], *others)[len(whole) - len(own) :])
    expected = torch.cat(parts)
    torch.testing.assert_close(result.double(), expected.detach(), rtol=1 / 250, atol=1e-4)
    expected_grads = torch.autograd.grad(expected, leaves, grad.double())
    for name, ours, theirs in zip(["qkvz", "gates", *NAMES], grads, expected_grads, strict=True):
        tolerance = 1 / 250 if ours.dtype is torch.bfloat16 else 2e-4
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), name


def test_the_oracle_is_transformers_layer():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(
        hidden_size=16, linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=10,
        linear_value_head_dim=7, linear_conv_kernel_dim=4, rms_norm_eps=EPS,
    )  # fmt: skip
    layer = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    weights = random_weights(ODD)
    layer.load_state_dict(dict(zip(NAMES, weights, strict=True)), strict=False)
    x = torch.randn(70, 16)
    qkvz = torch.cat([layer.in_proj_qkv(x), layer.in_proj_z(x)], dim=1)
    gates = torch.cat([layer.in_proj_b(x), layer.in_proj_a(x)], dim=1)
    torch.testing.assert_close(layer.out_proj(exact(ODD, qkvz, gates, *weights)), layer(x[None])[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "groups"),
    [
        # Prompts and responses shorter than the convolution, one with no tokens, and two runs of responses.
        pytest.param(ODD, ((5, 1, 0, 2, CHECKPOINT_TOKENS, 4), (1, 3, 0), (2,)), id="odd"),
        pytest.param(
            NO_TAIL, ((CHECKPOINT_TOKENS, 3, 0),), id="prompt-ends-at-a-checkpoint", marks=slow_if_interpreted
        ),
        pytest.param(NO_TAIL, ((4, 0),), id="only-an-empty-response"),
        pytest.param(RAGGED, ((4, 3, 2),), id="ragged", marks=slow_if_interpreted),
        pytest.param(REAL, ((2, 1, 1),), id="real", marks=slow_if_interpreted),
    ],
)
def test_results_and_gradients_match_float64(kernels, heads, groups):
    check_against_float64(kernels, heads, groups, random_inputs(heads, sum(map(sum, groups))), random_weights(heads))


@slow_if_interpreted
def test_saturated_gates_and_tokens_of_zeros_match_float64(kernels):
    qkvz, gates = random_inputs(ODD, 20)
    qkvz[:2] = 0
    qkvz[9] *= 100
    gates[4:8] = torch.tensor([-1e3, -90, 90, 1e3])[:, None]
    weights = random_weights(ODD)
    weights[1][-1] = 5
    check_against_float64(kernels, ODD, ((11, 9),), (qkvz, gates), weights)


@pytest.mark.slow
def test_gradients_do_not_drift_over_a_long_response(kernels):
    heads = DeltaHeads(1, 3, 16, 16, conv_size=4)
    check_against_float64(kernels, heads, ((100, 1400),), random_inputs(heads, 1500), random_weights(heads))


@pytest.mark.parametrize(
    "heads",
    [ODD, *(pytest.param(heads, marks=slow_if_interpreted) for heads in (RAGGED, NO_TAIL, REAL))],
    ids=["odd", "ragged", "no-tail", "real"],
)
def test_decoding_and_any_chunks_give_the_bits_of_training(kernels, heads):
    qkvz, gates = (each.to(kernels.device) for each in random_inputs(heads, 22))
    weights = for_kernels(kernels, random_weights(heads))
    batch, _ = training_batch(kernels, ((7, 6, 4), (2, 3)))
    trained = kernels.delta.forward(qkvz, gates, weights, batch, dirty_states(kernels, 3, heads), heads)

    # Each part is a first row and a segment. The first prompt's responses fork from slot 1, and later move on.
    padding = (17, segment(0, 1, 0, -1, 0))
    forwards = [
        [(0, segment(0, 1, 7, -1, 1))],
        [(19, segment(2, 3, 2, 4, 5)), (1, segment(1, 3, 7, 1, 1)), (17, segment(0, 2, 2, -1, 4))],
        [(3, segment(3, 7, 7, 1, 1)), (7, segment(7, 8, 7, 1, 2)), (20, segment(3, 3, 2, 5, 6))],
        [(8, segment(8, 9, 7, 2, 2)), padding, (13, segment(7, 8, 7, 1, 3)), padding, (20, segment(3, 4, 2, 6, 6))],
        [(14, segment(8, 11, 7, 3, 1)), (21, segment(4, 5, 2, 6, 0)), (9, segment(9, 13, 7, 2, 2))],
    ]
    states = dirty_states(kernels, 7, heads)
    for count, parts in zip([1, 2, 5, 2, 1], forwards, strict=True):
        rows = [first + index for first, each in parts for index in range(len(each.tokens))]
        batch = TokenBatch.of([each for _, each in parts], kernels.device)
        with threads(count):
            result = kernels.delta.forward(qkvz[rows], gates[rows], weights, batch, states, heads)
        assert result.isfinite().all() and same_bits(result, trained[rows])
    assert states.recurrent[0].isnan().all() and states.tails[0].isnan().all()


@slow_if_interpreted
def test_a_state_has_the_same_bits_wherever_its_tokens_were_cut(kernels):
    """The results are rounded to bf16, which would hide most differences in a last bit."""
    length = CHECKPOINT_TOKENS + 6
    qkvz, gates = (each.to(kernels.device) for each in random_inputs(ODD, length))
    weights = for_kernels(kernels, random_weights(ODD))
    states = dirty_states(kernels, 3, ODD)
    for slot, start, stop in [(1, 0, length), (2, 0, 2), (2, 2, 3), (2, 3, length - 1), (2, length - 1, length)]:
        batch = TokenBatch.of([segment(start, stop, 3, slot if start else -1, slot)], kernels.device)
        with threads(slot):
            kernels.delta.forward(qkvz[start:stop], gates[start:stop], weights, batch, states, ODD)
    assert states.recurrent[1].isfinite().all()
    assert same_bits(states.recurrent[1], states.recurrent[2]) and same_bits(states.tails[1], states.tails[2])


@slow_if_interpreted
def test_a_backward_repeats_in_every_bit(kernels):
    groups = ((3, 4, 2, 5), (2, 3, 1))
    heads = replace(REAL, num_value_heads=4) if kernels.name == "cpu" else ODD
    arguments = (random_inputs(heads, 20), random_weights(heads), torch.randn(20, heads.value_size).bfloat16())
    with threads(5):
        first, second = (train(kernels, heads, groups, *arguments) for _ in range(2))
    assert all(map(same_bits, first, second))


def test_vnni_without_bf16_gives_the_bits_of_avx2(kernels):
    if not kernels.instruction_set.endswith("vnni"):
        pytest.skip("only these sets promise it")
    batch, _ = training_batch(kernels, ((100, 400),))
    inputs = (*random_inputs(REAL, 500), for_kernels(kernels, random_weights(REAL)), batch)
    results = [each.delta.forward(*inputs, each.delta.new_states(2, REAL), REAL) for each in (kernels, make("avx2"))]
    assert same_bits(*results)


class Allocations(TorchDispatchMode):
    """Adds up the sizes of the new tensors that operators make."""

    num_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not operator.is_view:
            self.num_bytes += result.nbytes
        return result


@pytest.mark.parametrize("groups", [((8, 500),), ((8, *[1] * 500),)], ids=["long", "many"])
def test_the_backward_takes_no_state_for_each_token_or_response(kernels, groups):
    if kernels.name != "cpu":
        pytest.skip("the reference frees as it goes, and tests/cuda counts Triton's bytes without running it")
    batch, _ = training_batch(kernels, groups)
    grad = torch.randn(508, REAL.value_size).bfloat16()
    inputs = (*random_inputs(REAL, 508), for_kernels(kernels, random_weights(REAL)))
    states = kernels.delta.new_states(2, REAL)
    with Allocations() as allocations:
        kernels.delta.backward(grad, *inputs, batch, states, REAL)
    assert grad.nbytes < allocations.num_bytes < 508 * REAL.state_bytes / 8
