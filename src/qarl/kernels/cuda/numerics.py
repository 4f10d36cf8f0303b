"""Casts and the tile product. Both differ under Triton's interpreter."""

import numpy as np
import triton
import triton.language as tl

from qarl.kernels.cuda.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def widen(x):
    """From bf16 to fp32."""
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x):
    """From fp32 to bf16, half to even. The interpreter's own cast truncates."""
    if _INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@triton.jit
def _tensor_core_dot(a, b, total):
    if a.dtype == tl.float8e4nv:
        # Hopper adds FP8 products with fewer bits than fp32 has, so no more than one tile's are added that way.
        return tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, total, out_dtype=total.dtype)


def _truncating_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The interpreter's stand-in for tensor cores, which add 32 bytes of K at a time and truncate each sum.

    It does not give a card's bits. It does lose about as many, and like a card's they depend on the order of the sums.
    """
    if total.dtype == tl.int32:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    run = 256 // a.dtype.primitive_bitwidth
    is_fp8 = a.dtype == tl.float8e4nv
    # Under the interpreter, a tensor is a NumPy array.
    left = a.to(tl.float32).handle.data.astype(np.float64)
    right = b.to(tl.float32).handle.data.astype(np.float64)
    before = total.handle.data
    sums = np.zeros_like(before) if is_fp8 else before
    dropped_bits = 52 - (13 if is_fp8 else 23)
    for start in range(0, len(right), run):
        exact = sums + left[:, start : start + run] @ right[start : start + run]
        sums = (exact.view(np.int64) >> dropped_bits << dropped_bits).view(np.float64)
    result = total + 0.0
    result.handle.data[:] = before + sums if is_fp8 else sums
    return result


dot = _truncating_dot if INTERPRETED else _tensor_core_dot
"""`dot(a, b, total)` is `total + a @ b`, in int32 or fp32."""
