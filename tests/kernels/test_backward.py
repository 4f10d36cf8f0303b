"""The CPU's own backward of a GEMM and of the LM head, against float64."""

import math
from itertools import pairwise

import pytest
import torch
from backends import NAMES, make, packed, same_bits, scheme_of, threads, uneven

from qarl.kernels.cpu.products import IntegerBackward
from qarl.kernels.protocol import LoraBuffers
from qarl.quant import formats as quant
from qarl.quant.formats import INT8, SCHEMES

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
VOCAB_SIZE, WIDTH, TEMPERATURE = 20_011, 40, 0.7
IN_BYTES = 0.03
"""The error allowed to a weight's gradient from int8 inputs, for which the gradient is rounded to 8 bits."""


@pytest.fixture(params=[name for name in NAMES if name not in ("reference", "triton")])
def cpu(request):
    """Each instruction set in turn."""
    torch.manual_seed(0)
    return make(request.param)


def rounded(matrix, scheme):
    return quant.dequantize(quant.quantize(matrix, scheme)).double()


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def products(cpu, grad, x, weight, scheme, offsets=None):
    """Both gradients. The integer kernels are run on every instruction set, also where `auto` would take floats."""
    backward = IntegerBackward(cpu, cpu._native, packed(cpu, weight, scheme))
    split = weight.shape[-2] // 3
    parts = [torch.zeros_like(part).contiguous() for part in weight.tensor_split([split], dim=-2)]
    backward.add_weight_gradient(grad, x, offsets, [(slice(0, split), parts[0]), (slice(split, None), parts[1])])
    return backward.input_gradient(grad, offsets), torch.cat(parts, dim=-2)


def exact_products(grad, x, weight, scheme):
    return grad.double() @ rounded(weight, scheme), grad.double().T @ rounded(x, scheme.inputs)


def assert_close(cpu, grad, x, weight, scheme, tolerance=0.002):
    grad_x, grad_weight = products(cpu, grad, x, weight, scheme)
    exact_x, exact_weight = exact_products(grad, x, weight, scheme)
    assert error(grad_x, exact_x) < tolerance
    assert error(grad_weight, exact_weight) < (IN_BYTES if scheme.activations is INT8 else tolerance)


@every_scheme
@pytest.mark.parametrize(("m", "n", "k", "group"), [(1, 5, 8, 8), (53, 131, 72, 24), (1027, 515, 24, 24)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_products_match_float64(cpu, scheme, m, n, k, group, dtype):
    assert_close(cpu, uneven(m, n).to(dtype), uneven(m, k).bfloat16(), uneven(n, k), scheme_of(scheme, group))


@every_scheme
def test_the_longest_sums_of_the_largest_integers_do_not_overflow(cpu, scheme):
    signs = torch.tensor([1.0, -1] * 4).expand(1024, 8).contiguous()
    assert_close(cpu, torch.ones(1024, 1024), signs.bfloat16(), signs, scheme_of(scheme, 8), 1e-3)


@pytest.mark.parametrize("density", [0.03, 0.1, 0.3, 1.0])
def test_no_sum_of_bytes_overflows_when_every_product_has_one_sign(cpu, density):
    # Each output meets a few equal gradients in each chunk, alone or side by side, and the codes are the largest.
    grad = (torch.rand(96, 500) < density) * torch.tensor([1.0, -1] * 250)
    x = torch.tensor([1.0, -1] * 4).expand(96, 8).bfloat16().contiguous()
    _, ours = products(cpu, grad, x, torch.ones(500, 8), SCHEMES["w8a8"])
    _, exact = exact_products(grad, x, torch.ones(500, 8), SCHEMES["w8a8"])
    # A code is at least 15, so rounding changes it by at most a thirtieth.
    assert ((ours - exact).abs() <= exact.abs() / 30).all()


def test_a_token_with_huge_inputs_costs_only_its_own_chunk_precision(cpu):
    grad, x = torch.randn(640, 50), torch.randn(640, 16).bfloat16()
    x[0] = 0
    x[0, 0] = 1e5
    _, ours = products(cpu, grad, x, torch.ones(50, 16), SCHEMES["w8a8"])
    _, exact = exact_products(grad[32:], x[32:], torch.ones(50, 16), SCHEMES["w8a8"])
    assert error(ours[:, 1:], exact[:, 1:]) < IN_BYTES


@every_scheme
@pytest.mark.parametrize("size", [1e-25, 1e30])
def test_a_tiny_or_huge_gradient_is_as_precise_as_any(cpu, scheme, size):
    assert_close(cpu, uneven(20, 30) * size, uneven(20, 16).bfloat16(), uneven(30, 16), scheme_of(scheme, 8))


@every_scheme
def test_rows_of_zeros_give_zeros_and_cost_the_others_no_precision(cpu, scheme):
    grad, x, weight = uneven(20, 30), uneven(20, 16).bfloat16() * 1e-4, uneven(30, 16) * 1e-4
    grad[3], grad[:, 4], x[5], weight[6] = 0, 0, 0, 0
    assert_close(cpu, grad, x, weight, scheme_of(scheme, 8))
    grad_x, grad_weight = products(cpu, grad, x, weight, scheme_of(scheme, 8))
    assert not grad_x[3].any() and not grad_weight[4].any()


@every_scheme
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", ["grad", "x", "weight"])
def test_what_is_not_finite_stays_visible(cpu, scheme, value, where):
    given = {"grad": uneven(20, 30), "x": uneven(20, 16).bfloat16(), "weight": uneven(30, 16)}
    given[where][7, 9] = value
    ours = products(cpu, **given, scheme=scheme_of(scheme, 8))
    for product, exact in zip(ours, exact_products(**given, scheme=scheme_of(scheme, 8)), strict=True):
        assert not product[~exact.isfinite()].isfinite().any()
        assert product.isfinite().all() == exact.isfinite().all()


@every_scheme
def test_each_expert_has_the_bits_of_a_dense_layer_on_any_threads(cpu, scheme):
    scheme, weights, bounds = scheme_of(scheme, 32), uneven(5, 150, 96), [0, 0, 1, 131, 131, 136]
    grad, x = uneven(136, 150), uneven(136, 96).bfloat16()
    with threads(3):
        grad_x, grad_weights = products(cpu, grad, x, weights, scheme, torch.tensor(bounds, dtype=torch.int32))
    for expert, (start, end) in enumerate(pairwise(bounds)):
        with threads(1):
            dense = products(cpu, grad[start:end], x[start:end], weights[expert], scheme)
        assert same_bits(grad_x[start:end], dense[0]) and same_bits(grad_weights[expert], dense[1])


@every_scheme
def test_lora_gradients_follow_from_the_weights_by_the_chain_rule(cpu, scheme):
    scheme, grad, x = scheme_of(scheme, 8), uneven(70, 50), uneven(70, 24).bfloat16()
    lora = LoraBuffers(torch.randn(3, 24), torch.randn(30, 3), torch.zeros(3, 24), torch.zeros(30, 3))
    backward = IntegerBackward(cpu, cpu._native, packed(cpu, uneven(50, 24), scheme))
    backward.add_weight_gradient(grad, x, None, [(slice(20, 50), lora)])
    whole = grad[:, 20:].double().T @ rounded(x, scheme.inputs)
    assert error(lora.a_grad, lora.b.double().T @ whole) < (IN_BYTES if scheme.activations is INT8 else 0.005)
    assert error(lora.b_grad, whole @ lora.a.double().T) < 0.005


def head_gradients(cpu, logits, tokens, grad, scheme=SCHEMES["bf16"]):
    """Ours and float64's, each for the input and then for the weight. The weight's rows have much in common."""
    generator = torch.Generator().manual_seed(1)
    weight = torch.randn(logits.shape[1], WIDTH, generator=generator) + 3
    hidden = torch.randn(len(logits), WIDTH, generator=generator).bfloat16()
    exact = torch.zeros_like(logits, dtype=torch.float64).scatter_(1, tokens[:, None], 1)
    exact = (exact - (logits.double() / TEMPERATURE).softmax(1)) * grad[:, None] / TEMPERATURE

    head, grad_weight = cpu.head_backward(packed(cpu, weight, scheme), TEMPERATURE), torch.zeros_like(weight)
    head.keep(0, logits.clone(), cpu.score(logits, TEMPERATURE, tokens))
    grad_hidden = head.backward(0, grad, hidden, tokens, [(slice(None), grad_weight)])
    return (grad_hidden, grad_weight), exact_products(exact, hidden, weight, scheme)


def peaked_logits(rows, vocab_size=VOCAB_SIZE):
    """A few likely tokens, and a long tail that has some hundredths of the probability."""
    ranks = torch.rand(rows, vocab_size).argsort(1) + 1
    logits = -1.5 * TEMPERATURE * ranks.log()
    return logits, torch.multinomial((logits / TEMPERATURE).softmax(1), 1)[:, 0]


@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "w4a8"])
@pytest.mark.parametrize("confidence", [0, 5])
def test_the_head_skips_most_of_the_vocabulary_and_stays_close(cpu, scheme, confidence):
    logits, tokens = peaked_logits(12)
    logits[range(12), tokens] += confidence
    ours, exact = head_gradients(cpu, logits, tokens, torch.randn(12), scheme_of(scheme, 8))
    assert error(ours[0], exact[0]) < 0.015 and error(ours[1], exact[1]) < 0.01
    assert ours[1].any(1).float().mean() < 0.3


@pytest.mark.slow
def test_the_head_stays_close_with_a_vocabulary_of_262k(cpu):
    logits, tokens = peaked_logits(12, 262_208)
    tokens[0] = 262_207
    ours, exact = head_gradients(cpu, logits, tokens, torch.randn(12))
    assert error(ours[0], exact[0]) < 0.015 and error(ours[1], exact[1]) < 0.01


def test_a_flat_distribution_has_the_whole_vocabularys_gradient(cpu):
    logits, tokens = torch.randn(4, VOCAB_SIZE) * 0.1, torch.arange(4)
    ours, exact = head_gradients(cpu, logits, tokens, torch.randn(4))
    assert error(ours[1][4:], exact[1][4:]) < 0.01


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["logits", "grad"])
def test_the_head_passes_on_what_is_not_finite(cpu, value, where):
    logits, tokens = peaked_logits(3)
    grad = torch.ones(3)
    (logits[:, 77] if where == "logits" else grad)[1] = value
    (grad_hidden, grad_weight), _ = head_gradients(cpu, logits, tokens, grad)
    assert not grad_hidden[1].isfinite().any() and not grad_weight.isfinite().all()


def test_the_heads_gradient_does_not_depend_on_the_threads(cpu):
    given = (*peaked_logits(9), torch.randn(9))
    with threads(1):
        alone, _ = head_gradients(cpu, *given)
    with threads(3):
        shared, _ = head_gradients(cpu, *given)
    assert all(map(same_bits, alone, shared))
