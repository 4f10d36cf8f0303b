"""Norms, gates, routing and log-probs on every backend: against float64, and row by row."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from backends import same_bits, threads

from qarl.kernels.autograd import Ops

widths = pytest.mark.parametrize("width", [1, 7, 50, 576])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on(kernels, *tensors):
    return [tensor.to(kernels.device) for tensor in tensors]


def rows_are_independent(kernel, *inputs):
    """Returns the results for the whole batch, having checked parts of it against them."""

    def run(rows):
        results = kernel(*(tensor[rows] for tensor in inputs))
        return [result.cpu() for result in (results if isinstance(results, tuple) else [results])]

    whole = run(slice(None))
    for count, rows in [(1, slice(3, 4)), (2, slice(1, 8)), (5, slice(2, None))]:
        with threads(count):
            assert all(same_bits(part, result[rows]) for part, result in zip(run(rows), whole, strict=True))
    return whole


def close_in_bf16(result, exact, atol=1e-30):
    torch.testing.assert_close(result.double(), exact, rtol=1 / 250, atol=atol)


def gradient_is_close(ours, function, grad, *inputs):
    leaves = [x.double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(function(*leaves), leaves, grad.double())
    return all((a.cpu() - b).norm() <= 0.01 * b.norm() + 1e-4 for a, b in zip(ours, expected, strict=True))


@widths
def test_rms_norm(kernels, width):
    x, weight, grad = torch.randn(70, width) * 30, torch.randn(width), torch.randn(70, width).bfloat16()
    x[0] = 0

    def exact(x, weight):
        return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weight

    [result] = rows_are_independent(lambda x: kernels.rms_norm(x, *on(kernels, weight), 1e-5), *on(kernels, x))
    close_in_bf16(result, exact(x.double(), weight))
    assert gradient_is_close(kernels.gradients.rms_norm(*on(kernels, grad, x, weight), 1e-5), exact, grad, x, weight)


@widths
@pytest.mark.parametrize(
    ("activation", "function", "atol"),
    # Far below zero, even float64 loses `1 + tanh`.
    [("silu", F.silu, 1e-30), ("gelu_tanh", partial(F.gelu, approximate="tanh"), 1e-13)],
    ids=["silu", "gelu_tanh"],
)
def test_swiglu(kernels, width, activation, function, atol):
    both, grad = (torch.randn(70, 2 * width) * 4).bfloat16(), torch.randn(70, width).bfloat16()
    both[:4, 0] = torch.tensor([-1e4, -90, 90, 1e4])

    def exact(both):
        return function(both[:, :width]) * both[:, width:]

    [result] = rows_are_independent(lambda both: kernels.swiglu(both, activation), *on(kernels, both))
    close_in_bf16(result, exact(both.double()), atol)
    for rows in (slice(4), slice(4, None)):
        ours = kernels.gradients.swiglu(*on(kernels, grad[rows], both[rows]), activation)
        assert gradient_is_close([ours], exact, grad[rows], both[rows])


@pytest.mark.parametrize(("width", "gates"), [(1, 1), (7, 7), (50, 1), (1100, 1100), (1100, 1)])
def test_sigmoid_gate(kernels, width, gates):
    both, grad = (torch.randn(20, width + gates) * 4).bfloat16(), torch.randn(20, width).bfloat16()
    both[:4, width] = torch.tensor([-1e4, -90, 90, 1e4])

    def exact(both):
        return both[:, :width] * both[:, width:].sigmoid()

    def ours(both):
        return Ops(kernels, None).sigmoid_gate(both[:, :width], both[:, width:])

    close_in_bf16(*rows_are_independent(ours, *on(kernels, both)), exact(both.double()))
    leaf = both.to(kernels.device, copy=True).requires_grad_()
    ours(leaf).backward(*on(kernels, grad))
    sizes = [width, gates]
    assert gradient_is_close(leaf.grad.split(sizes, 1), lambda x, gate: x * gate.sigmoid(), grad, *both.split(sizes, 1))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(5, 3), (128, 8), (2, 2), (512, 10)])
def test_routing_takes_the_lowest_index_of_a_tie(kernels, experts, top_k, renormalize):
    logits, grad = torch.randint(-2, 3, (40, experts)).float(), torch.randn(40, top_k)
    chosen, weights = rows_are_independent(lambda x: kernels.route(x, top_k, renormalize), *on(kernels, logits))
    assert chosen.tolist() == [sorted(range(experts), key=lambda e: -row[e])[:top_k] for row in logits.tolist()]

    def exact(logits):
        shares = logits.softmax(1).gather(1, chosen)
        return shares / shares.sum(1, keepdim=True) if renormalize else shares

    torch.testing.assert_close(weights.double(), exact(logits.double()), rtol=2e-6, atol=0)
    ours = kernels.gradients.route(*on(kernels, grad, logits, chosen), renormalize)
    assert gradient_is_close([ours], exact, grad, logits)


@widths
def test_combine(kernels, width):
    outputs, places = torch.randn(120, width).bfloat16(), torch.randperm(120).view(40, 3)
    weights, residual, grad = torch.rand(40, 3), torch.randn(40, width), torch.randn(40, width)

    def exact(outputs, weights):
        return (outputs[places] * weights[..., None]).sum(1)

    [result] = rows_are_independent(
        lambda *rows: kernels.combine(*on(kernels, outputs), *rows, 0.22), *on(kernels, places, weights, residual)
    )
    torch.testing.assert_close(result, (residual + 0.22 * exact(outputs.double(), weights)).float())
    ours = kernels.gradients.combine(*on(kernels, grad, outputs, places, weights))
    assert gradient_is_close(ours, exact, grad, outputs, weights)


@pytest.mark.parametrize("temperature", [1.0, 0.6, 0.01])
@pytest.mark.parametrize("vocabulary", [3, 269, 49155, pytest.param(262208, marks=pytest.mark.slow)])
def test_log_probs_and_entropy(kernels, vocabulary, temperature):
    logits, grad = torch.randn(9, vocabulary) * 4 + 20, torch.randn(9)
    tokens = torch.randint(vocabulary, (9,))
    exact = (logits.double() / temperature).log_softmax(1)
    _, logprobs, entropy = rows_are_independent(
        lambda x, tokens: kernels.score(x, temperature, tokens), *on(kernels, logits, tokens)
    )
    torch.testing.assert_close(logprobs.double(), exact.gather(1, tokens[:, None])[:, 0], rtol=2e-6, atol=4e-6)
    torch.testing.assert_close(entropy.double(), -(exact.exp() * exact).sum(1), rtol=1e-5, atol=1e-5)
    ours = kernels.gradients.score(*on(kernels, grad, logits.clone()), temperature, *on(kernels, tokens))
    assert gradient_is_close(
        [ours], lambda x: -F.cross_entropy(x / temperature, tokens, reduction="none"), grad, logits
    )


@pytest.mark.parametrize(("vocabulary", "rows"), [(5, 60), (4500, 60), pytest.param(262208, 9, marks=pytest.mark.slow)])
def test_a_draw_is_where_the_cumulative_probability_passes_the_uniform(kernels, vocabulary, rows):
    logits, uniforms = torch.randn(rows, vocabulary) * 3, torch.rand(rows, dtype=torch.float64)
    logits[:, [0, 2, -1]] = -torch.inf
    uniforms[0], uniforms[1] = 0, 1 - 2.0**-53
    tokens, logprobs, _ = rows_are_independent(lambda x, u: kernels.sample(x, 0.7, u), *on(kernels, logits, uniforms))
    probabilities = (logits.double() / 0.7).softmax(1)
    own, upto = (each.gather(1, tokens[:, None])[:, 0] for each in (probabilities, probabilities.cumsum(1)))
    assert ((upto - own - 2e-6 <= uniforms) & (uniforms <= upto + 2e-6) & (own > 0)).all()
    assert same_bits(kernels.score(*on(kernels, logits), 0.7, *on(kernels, tokens)).logprobs, logprobs)


def test_logits_that_are_not_finite_still_give_tokens_and_experts_that_exist(kernels):
    logits = torch.tensor([[torch.nan] * 5, [0, torch.inf, 0, 0, 0], [-torch.inf] * 5], device=kernels.device)
    scores = kernels.sample(logits, 1.0, torch.full((3,), 0.9, dtype=torch.float64, device=kernels.device))
    assert set(scores.tokens.tolist()) <= set(range(5)) and not scores.logprobs.isfinite().any()
    assert all(len(set(row) & set(range(5))) == 3 for row in kernels.route(logits, 3, True)[0].tolist())
