"""`quant.quantize` and `quant.dequantize`, each in one pass. A group of values that share a scale is a row here."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.cuda.launch import launch, row_tile, tiles, warps_for
from qarl.kernels.cuda.numerics import narrow, widen
from qarl.quant.formats import BF16, QuantizedWeight, Scheme

_TINY = tl.constexpr(2.0**-100)
# Adding this leaves an fp32 value no bits for a fraction, which rounds it half to even.
_WHOLE = tl.constexpr(1.5 * 2.0**23)


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    weight = weight.bfloat16()
    format = scheme.weights
    if format is BF16:
        return QuantizedWeight(weight, None, scheme)
    *stack, k = weight.shape
    group = scheme.group or k
    codes = weight.new_empty(*stack, k * format.bits // 8, dtype=format.storage)
    scales = weight.new_empty(*stack, k // group)
    rows, columns = row_tile(group)
    count = scales.numel()
    launch(
        _quantize, (tiles(count, rows),), weight, codes.view(torch.uint8), scales, count, WIDTH=group,
        FORMAT=format.name, LOWEST=float(format.lowest), HIGHEST=float(format.highest), DIVISORS=scheme.divisors,
        ROWS=rows, COLUMNS=columns, num_warps=warps_for(columns),
    )  # fmt: skip
    return QuantizedWeight(codes, scales, scheme)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if weight.scales is None:
        return weight.codes.to(dtype)
    out = weight.scales.new_empty(weight.shape, dtype=dtype)
    group = weight.scheme.group or weight.shape[-1]
    rows, columns = row_tile(group)
    count = weight.scales.numel()
    launch(
        _dequantize, (tiles(count, rows),), weight.codes, weight.scales, out, count, WIDTH=group,
        NIBBLES=weight.scheme.weights.bits == 4, ROWS=rows, COLUMNS=columns, num_warps=warps_for(columns),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _quantize(
    values, codes, scales, count, WIDTH: tl.constexpr, FORMAT: tl.constexpr, LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr, DIVISORS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    x = widen(tl.load(values + row * WIDTH + column, inside, other=0))
    # Sizes are compared as integers, among which a NaN is the largest. A float maximum would drop it.
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)

    scale = _scale(top, DIVISORS[0])
    if len(DIVISORS) > 1:
        unit = tl.div_rn(1024.0, tl.maximum(top, _TINY))
        least = _error(x, scale, unit, LOWEST, HIGHEST)
        for index in tl.static_range(1, len(DIVISORS)):
            candidate = _scale(top, DIVISORS[index])
            error = _error(x, candidate, unit, LOWEST, HIGHEST)
            scale, least = tl.where(error < least, candidate, scale), tl.minimum(error, least)
    tl.store(scales + row, narrow(scale), row < count)

    scaled = tl.clamp(tl.div_rn(x, scale), LOWEST, HIGHEST)
    if FORMAT == "fp8":
        tl.store(codes + row * WIDTH + column, _e4m3(scaled), inside)
    elif FORMAT == "int8":
        tl.store(codes + row * WIDTH + column, (scaled + _WHOLE - _WHOLE).to(tl.int32).to(tl.uint8), inside)
    else:
        low, high = tl.split(tl.reshape((scaled + _WHOLE - _WHOLE).to(tl.int32) + 8, (ROWS, COLUMNS // 2, 2)))
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        tl.store(codes + row * (WIDTH // 2) + pair, (low | high << 4).to(tl.uint8), (row < count) & (pair < WIDTH // 2))


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    codes, scales, out, count, WIDTH: tl.constexpr, NIBBLES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    if NIBBLES:
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        x = unpack_nibbles(tl.load(codes + row * (WIDTH // 2) + pair, (row < count) & (pair < WIDTH // 2), other=0))
    else:
        x = tl.load(codes + row * WIDTH + column, inside, other=0.0)
    x = x.to(tl.float32) * widen(tl.load(scales + row, row < count, other=0))
    if out.dtype.element_ty == tl.bfloat16:
        x = narrow(x)
    tl.store(out + row * WIDTH + column, x, inside)


@triton.jit
def unpack_nibbles(pairs):
    """From [rows, n] bytes to their [rows, 2n] int8 codes."""
    return tl.reshape(tl.join(pairs & 15, pairs >> 4), (pairs.shape[0], 2 * pairs.shape[1])).to(tl.int8) - 8


@triton.jit
def int8_scale(a, b):
    """The fp32 scale of each row, for rows that are held as two tiles of bf16 values in fp32."""
    sizes = tl.maximum(a.to(tl.int32, bitcast=True) & 0x7FFFFFFF, b.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return _scale(tl.max(sizes, 1, keep_dims=True).to(tl.float32, bitcast=True), 127.0)


@triton.jit
def int8_codes(x, scale):
    return (tl.clamp(tl.div_rn(x, scale), -127.0, 127.0) + _WHOLE - _WHOLE).to(tl.int32).to(tl.int8)


@triton.jit
def _scale(top, DIVISOR: tl.constexpr):
    scale = widen(narrow(tl.div_rn(top, DIVISOR)))
    return tl.where(scale < _TINY, 1.0, scale)


@triton.jit
def _error(x, scale, unit, LOWEST: tl.constexpr, HIGHEST: tl.constexpr):
    code = tl.clamp(tl.div_rn(x, scale), LOWEST, HIGHEST) + _WHOLE - _WHOLE
    error = ((x - code * scale) * unit).to(tl.int32)
    return tl.sum(error * error, 1, keep_dims=True)


@triton.jit
def _e4m3(x):
    """The bits of the nearest e4m3 value, half to even."""
    bits, size = x.to(tl.uint32, bitcast=True), tl.abs(x)
    normal = (((bits & 0x7FFFFFFF) + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size * 512 + _WHOLE - _WHOLE).to(tl.uint32)
    return (tl.where(size * 64 < 1, subnormal, normal) | (bits >> 31) << 7).to(tl.uint8)
