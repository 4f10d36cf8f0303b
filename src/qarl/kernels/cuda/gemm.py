"""The grouped GEMM of every scheme. A dense GEMM is one group.

One program computes a tile of the result and walks K in order, so K is never split. It computes the tile transposed:
tensor cores take their left operand from registers, which is where 4-bit codes are unpacked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.cuda.launch import launch, power_of_two, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import quantize, unpack_nibbles
from qarl.kernels.cuda.tiling import gemm_tile
from qarl.kernels.protocol import PackedWeight

_STEP_BYTES = 128
# The shortest K of an 8-bit tensor-core instruction.
_SHORTEST_STEP = 32


def gemm(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    multiplier: float = 1.0,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    m, k = x.shape
    n = weight.shape[-2]
    scheme = weight.scheme
    if k != weight.shape[-1]:
        raise TypeError(f"rows of {k} values cannot meet a weight of shape {weight.shape}")
    inputs = quantize(x, scheme.inputs)
    out = x.new_empty(m, n, dtype=dtype)
    experts = 1 if offsets is None else weight.shape[0]
    tile = gemm_tile()
    group = scheme.group or k
    step = min(_STEP_BYTES * 8 // scheme.activations.bits, max(_SHORTEST_STEP, power_of_two(group)))
    # Only the device knows each expert's rows. This many tiles cover any split, and those left over return at once.
    row_tiles = min(m, tiles(m, tile.rows) + experts - 1)
    launch(
        _gemm, (row_tiles, tiles(n, tile.columns)), inputs.codes, inputs.scales, weight.codes, weight.scales, offsets, bias,
        residual, out, m, float(multiplier), N=n, K=k, GROUP=group, NIBBLES=scheme.weights.bits == 4, EXPERTS=experts,
        LANES=power_of_two(experts), ROWS=tile.rows, COLUMNS=tile.columns, STEP=step, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["m"])
def _gemm(
    x, x_scales, codes, scales, offsets, bias, residual, out, m, multiplier, N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, NIBBLES: tl.constexpr, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if offsets is None:
        first, end, weight_row = tile * ROWS, m, column
    else:
        expert, first, end = _find_rows(offsets, tile, EXPERTS, LANES, ROWS)
        if first >= end:
            return
        weight_row = expert * N + column
    row = first + tl.arange(0, ROWS)[None, :]
    has_row, has_column = row < end, column < N

    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    STEPS: tl.constexpr = (GROUP + STEP - 1) // STEP
    x_rows, weight_rows = x + row * K, codes + weight_row * (K // 2 if NIBBLES else K)
    along, pairs = tl.arange(0, STEP), tl.arange(0, STEP // 2)[None, :]
    total = tl.full((COLUMNS, ROWS), 0, tl.float32 if NIBBLES else SUM)
    for step in range(K // GROUP * STEPS):
        # A step never crosses the end of a group.
        group, part = step // STEPS, step % STEPS
        start, left = group * GROUP + part * STEP, GROUP - part * STEP
        inputs = tl.load(x_rows + start + along[:, None], has_row & (along[:, None] < left), other=0.0)
        if NIBBLES:
            # Halving `start` would hide from the compiler that it is aligned.
            pair = part * (STEP // 2) + pairs
            packed = tl.load(weight_rows + group * (GROUP // 2) + pair, has_column & (pair < GROUP // 2), other=0)
            weights = unpack_nibbles(packed)
            if SUM == tl.float32:
                weights = narrow(weights.to(tl.float32))
            scale = widen(tl.load(scales + weight_row * (K // GROUP) + group, has_column, other=0))
            total += dot(weights, inputs, tl.full((COLUMNS, ROWS), 0, SUM)).to(tl.float32) * scale
        else:
            weights = tl.load(weight_rows + start + along[None, :], has_column & (along[None, :] < left), other=0.0)
            total = dot(weights, inputs, total)

    y = total.to(tl.float32)
    if scales is not None and not NIBBLES:
        y *= widen(tl.load(scales + weight_row, has_column, other=0))
    if x_scales is not None:
        y *= widen(tl.load(x_scales + row, has_row, other=0))
    if bias is not None:
        y += tl.load(bias + column, has_column, other=0)
    at_out, inside = row * N + column, has_row & has_column
    if residual is not None:
        y = tl.load(residual + at_out, inside, other=0) + y * multiplier
    if out.dtype.element_ty == tl.bfloat16:
        y = narrow(y)
    tl.store(out + at_out, y, inside)


@triton.jit
def _find_rows(offsets, tile, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its first row, and the end of the expert's rows. A tile that is left over has no rows."""
    lane = tl.arange(0, LANES)
    starts = tl.load(offsets + lane, lane < EXPERTS, other=0).to(tl.int64)
    ends = tl.load(offsets + lane + 1, lane < EXPERTS, other=0).to(tl.int64)
    counts = (ends - starts + (ROWS - 1)) // ROWS
    passed = tl.cumsum(counts, 0)
    expert = tl.sum((passed <= tile).to(tl.int64))
    first = tl.sum(tl.where(lane == expert, starts + (tile - passed + counts) * ROWS, 0))
    return expert, first, tl.load(offsets + expert + 1, expert < EXPERTS, other=0).to(tl.int64)
