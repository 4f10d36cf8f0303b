"""Quantization, packing and GEMM on every backend: accuracy against float64, and bits against the batch."""

from itertools import pairwise

import pytest
import torch
from backends import packed, same_bits, scheme_of, slow_if_interpreted, threads, uneven

from qarl.quant import formats as quant
from qarl.quant.formats import SCHEMES

# N, K and the 4-bit group: odd sizes, a real one, and groups longer and shorter than a kernel's chunk.
CASES = [
    *[(scheme, *shape) for scheme in SCHEMES for shape in [(37, 72, 24), (19, 256, 128), (5, 8, 8)]],
    *[pytest.param(scheme, 130, 576, 64, marks=slow_if_interpreted) for scheme in SCHEMES],
    *[(scheme, 21, 43, None) for scheme in ("bf16", "w8a8", "fp8")],
]
cases = pytest.mark.parametrize(("scheme", "n", "k", "group"), CASES)


def exact_product(x, weight, scheme):
    """In float64, with the sum of the terms' sizes, to which fp32's error is proportional."""
    a = quant.dequantize(quant.quantize(x, scheme.inputs)).double()
    b = quant.dequantize(quant.quantize(weight, scheme)).double()
    return a @ b.T, a.abs() @ b.abs().T


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@cases
def test_codes_and_scales_are_those_of_the_one_formula(kernels, scheme, n, k, group):
    scheme, weight = scheme_of(scheme, group), uneven(2, n, k)
    weight[0, 0], weight[0, 1] = 0, weight[0, 1] * 1e-38
    # Values half-way between two codes, and values in fp8's subnormal range.
    weight[0, 2] = torch.arange(k) % 15 - 7.5
    weight[0, 3] = torch.arange(k) - 3.5
    weight[0, 3, 0] = 127
    weight[0, 4] = torch.arange(k) / 1024
    weight[0, 4, 0] = 448
    for given in (weight, weight.bfloat16()):
        ours, expected = kernels.quantize(given.to(kernels.device), scheme), quant.quantize(weight, scheme)
        for result in (ours, kernels.unpack(kernels.pack(ours))):
            assert same_bits(result.codes, expected.codes)
            assert expected.scales is None or same_bits(result.scales, expected.scales)
    for dtype in (torch.float32, torch.bfloat16):
        assert same_bits(kernels.dequantize(ours, dtype), quant.dequantize(expected, dtype))


@pytest.mark.parametrize("size", [2.0**-90, 1, 2.0**110])
def test_every_bf16_value_gets_the_int8_code_of_a_true_division_by_every_scale(kernels, size):
    tops = torch.arange(128, 256.0)[:, None]
    values = torch.cat([tops.T / 2**shift for shift in range(11)], 1)
    rows = torch.minimum(values, tops) * torch.tensor([1, -1]).repeat(values.numel() // 2)
    rows = (torch.cat([rows, -rows]) * size).bfloat16()
    expected = quant.quantize(rows, SCHEMES["w8a8"])
    quotients = rows.double() / expected.scales.double()
    assert (quotients % 1 == 0.5).any()
    assert torch.equal(expected.codes.double(), quotients.round())
    assert same_bits(kernels.quantize(rows.to(kernels.device), SCHEMES["w8a8"]).codes, expected.codes)


@cases
def test_flips_are_counted_code_by_code(kernels, scheme, n, k, group):
    scheme, before = scheme_of(scheme, group), torch.randn(n, k)
    after = before + 0.3 * torch.randn(n, k) * (torch.rand(n, k) < 0.3)
    old, new = (quant.quantize(each, scheme).unscaled().view(torch.int32) for each in (before, after))
    assert kernels.count_flips(packed(kernels, before, scheme), packed(kernels, after, scheme)) == (old != new).sum()


@cases
@pytest.mark.parametrize("rows", [1, 29])
def test_gemm_matches_float64(kernels, scheme, n, k, group, rows):
    scheme, device = scheme_of(scheme, group), kernels.device
    x, weight, bias, residual = uneven(rows, k).bfloat16(), uneven(n, k), torch.randn(n), torch.randn(rows, n)
    exact, size = exact_product(x, weight, scheme)
    ready = packed(kernels, weight, scheme)
    # A GPU's tensor cores add FP8 products in about 14 bits, and truncate.
    bound = 1e-3 if kernels.name == "triton" and scheme.weights is quant.FP8 else 2e-6
    wide = kernels.gemm(x.to(device), ready, None, bias.to(device), residual.to(device), 0.3, torch.float32).cpu()
    assert ((wide - (residual + 0.3 * (exact + bias))).abs() <= bound * (size + 1)).all()
    assert ((kernels.gemm(x.to(device), ready).cpu() - exact).abs() <= bound * size + exact.abs() / 256).all()


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_integer_sums_do_not_saturate_on_the_largest_codes(kernels, scheme):
    scheme, signs = scheme_of(scheme, 128), torch.stack([torch.ones(1024), -torch.ones(1024), torch.randn(1024).sign()])
    result = kernels.gemm(signs.bfloat16().to(kernels.device), packed(kernels, signs, scheme), dtype=torch.float32)
    torch.testing.assert_close(result.cpu().double(), exact_product(signs, signs, scheme)[0], rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("size", [2, 12, 17, 40, 70, 127])
@pytest.mark.parametrize("mostly_zeros", [False, True])
def test_int8_sums_are_exact_for_activation_codes_of_every_size(kernels, size, mostly_zeros):
    """Sums in 16 bits are at their limit when every weight is 127 and has its activation's sign."""
    x = torch.randint(-size, size + 1, (24, 200)).float()
    x[:8], x[8:12] = x[:8].abs(), size
    x[:, 77] = 127
    weight = torch.cat([x.sign(), -x.sign()]) * 127
    if mostly_zeros:
        # The rows that choose the length of the sums have small codes, and the others must be exact all the same.
        x[::6] = 127 * torch.eye(4, 200)
    result = kernels.gemm(
        x.bfloat16().to(kernels.device), packed(kernels, weight, SCHEMES["w8a8"]), dtype=torch.float32
    )
    assert torch.equal(result.cpu(), (x.double() @ weight.double().T).float())


@cases
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, scheme, n, k, group):
    x, weight = uneven(150, k).bfloat16().to(kernels.device), packed(kernels, uneven(n, k), scheme_of(scheme, group))
    whole = kernels.gemm(x, weight, dtype=torch.float32)
    for count, (start, end) in zip([1, 2, 5, 2, 5, 1], pairwise([0, 1, 3, 8, 15, 40, 150]), strict=True):
        with threads(count):
            assert same_bits(kernels.gemm(x[start:end], weight, dtype=torch.float32), whole[start:end])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_expert_gives_its_rows_the_bits_of_a_dense_gemm(kernels, scheme):
    scheme, weights, offsets = scheme_of(scheme, 32), uneven(5, 37, 96), [0, 0, 1, 31, 31, 36]
    x = uneven(36, 96).bfloat16().to(kernels.device)
    bounds = torch.tensor(offsets, dtype=torch.int32, device=kernels.device)
    grouped = kernels.gemm(x, packed(kernels, weights, scheme), bounds, dtype=torch.float32)
    for weight, (start, end) in zip(weights, pairwise(offsets), strict=True):
        dense = kernels.gemm(x[start:end], packed(kernels, weight, scheme), dtype=torch.float32)
        assert same_bits(grouped[start:end], dense)


def test_rows_find_their_own_among_512_experts_in_the_forward_and_the_backward(kernels):
    weights, x = uneven(512, 3, 8).bfloat16(), uneven(6, 8).bfloat16()
    chosen = torch.tensor([0, 255, 256, 256, 300, 511])
    offsets = torch.searchsorted(chosen, torch.arange(513), out_int32=True).to(kernels.device)
    weight = packed(kernels, weights, SCHEMES["bf16"])
    result = kernels.gemm(x.to(kernels.device), weight, offsets, dtype=torch.float32)
    exact = (weights[chosen].double() @ x.double()[..., None])[..., 0]
    torch.testing.assert_close(result.cpu().double(), exact, rtol=1e-4, atol=1e-4)

    grad, grad_weights = torch.randn(6, 3).bfloat16(), torch.zeros(512, 3, 8, device=kernels.device)
    on_device = kernels.gradients.for_products(grad.to(kernels.device))
    products = kernels.gemm_backward(weight)
    products.add_weight_gradient(on_device, x.to(kernels.device), offsets, [(slice(None), grad_weights)])
    ours = products.input_gradient(on_device, offsets), grad_weights
    leaves = [each.double().requires_grad_() for each in (x, weights)]
    expected = torch.autograd.grad(leaves[1][chosen] @ leaves[0][..., None], leaves, grad.double()[..., None])
    for gradient, exact in zip(ours, expected, strict=True):
        assert ((gradient.cpu() - exact).flatten(1).norm(dim=1) <= 0.01 * exact.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_rows_give_exact_zeros_and_a_nan_row_spoils_only_itself(kernels, scheme):
    x, weight = torch.randn(4, 64).bfloat16(), torch.randn(9, 64)
    x[1], weight[2], x[3, 5] = 0, 0, torch.nan
    result = kernels.gemm(x.to(kernels.device), packed(kernels, weight, scheme_of(scheme, 32))).cpu()
    assert not result[1].any() and not result[:3, 2].any()
    assert result[:3].isfinite().all() and result[3].isnan().all()
