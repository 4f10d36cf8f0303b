"""The grouped GEMM of every scheme. A dense GEMM is one group.

Each output has one order of sums, which the weight's shape sets. K is cut into splits, and a split into steps. A split
adds its steps in order from zero, and the splits are added in order. Either one program does all that for a tile of the
result or, to fill the card at a small batch, each split has its own program and a second kernel adds their sums.

Tiles are computed transposed: tensor cores take their left operand from registers, where 4-bit codes are widened, and
only their right operand can be as narrow as a small batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from qarl.kernels.cuda import nibbles
from qarl.kernels.cuda.launch import MOST_REGISTERS, launch, power_of_two, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import quantize
from qarl.kernels.cuda.tiling import gemm_splits, gemm_tile
from qarl.kernels.cuda.widening import BF16_UNIT, INT8_UNIT, widen_nibbles
from qarl.kernels.protocol import PackedWeight
from qarl.quant.formats import INT4, INT8

_STEP_BYTES = 128
# Programs take this many tiles of rows through all the columns before the next, so that both operands stay in L2.
_BAND = tl.constexpr(8)
_ADDER_COLUMNS = 512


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

    group = piece = None
    if scheme.weights is INT4:
        layout = nibbles.layout_of(scheme, k)
        step, steps = layout.step, layout.steps
        group, piece = layout.group, layout.piece
        group_scales, column_scales = weight.scales, None
    else:
        step = _STEP_BYTES * 8 // scheme.weights.bits
        steps = tiles(k, step)
        group_scales, column_scales = None, weight.scales

    splits = gemm_splits(weight.shape)
    tile = gemm_tile(m, weight, dtype)
    spread = tile.spread and splits > 1
    sums = None
    if spread:
        sums = x.new_empty(splits, m, n, dtype=torch.int32 if scheme.weights is INT8 else torch.float32)
    elif scheme.weights is INT8:
        # Whole numbers add exactly, so one program need not keep the splits apart.
        splits = 1

    experts = 1 if offsets is None else weight.shape[0]
    # Only the device knows each expert's rows. This many tiles cover any share, and those left over return at once.
    row_tiles = min(m, tiles(m, tile.rows) + experts - 1)
    grid = (row_tiles * tiles(n, tile.columns), splits if spread else 1)
    ending = (column_scales, inputs.scales, bias, residual, out, m, float(multiplier))
    launch(
        _gemm, grid, inputs.codes, weight.codes, group_scales, offsets, sums, *ending, tiles(steps, splits), N=n, K=k,
        GROUP=group, PIECE=piece, STEP=step, STEPS=steps, SPLITS=splits, SPREAD=spread, EXPERTS=experts,
        LANES=power_of_two(experts), ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, SHORT=m < tile.rows,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    if spread:
        grid = (m, tiles(n, _ADDER_COLUMNS))
        launch(_add_splits, grid, sums, *ending, N=n, SPLITS=splits, COLUMNS=_ADDER_COLUMNS)
    return out


# If `steps_per_split` were a constant, the compiler would unroll a short split whole, and run out of registers.
@triton.jit(do_not_specialize=["m", "steps_per_split"])
def _gemm(
    x, codes, group_scales, offsets, sums, column_scales, row_scales, bias, residual, out, m, multiplier,
    steps_per_split, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PIECE: tl.constexpr, STEP: tl.constexpr,
    STEPS: tl.constexpr, SPLITS: tl.constexpr, SPREAD: tl.constexpr, EXPERTS: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    row_tile, column_tile = _find_tile((N + COLUMNS - 1) // COLUMNS)
    if offsets is None:
        expert, first_row, end = 0, row_tile * ROWS, m
    else:
        expert, first_row, end = find_rows(offsets, row_tile, EXPERTS, LANES, ROWS)
        if first_row >= end:
            return
    # Masks would slow the loads of x. So a short x repeats its last row, and a tile that passes x's end moves back.
    in_tile = tl.arange(0, ROWS)[None, :]
    if SHORT:
        row = in_tile.to(tl.int64)
        x_rows = x + tl.minimum(row, m - 1) * K
    else:
        top_row = tl.minimum(first_row, m - ROWS)
        row = top_row + in_tile
        x_rows = x + top_row * K + in_tile * K
    first_column = column_tile * COLUMNS
    column = first_column + tl.arange(0, COLUMNS)[:, None]
    has_row = (row >= first_row) & (row < end)
    has_column = (column < N) | (N % COLUMNS == 0)

    WHOLE_NUMBERS: tl.constexpr = codes.dtype.element_ty == tl.int8 and GROUP is None
    total = tl.full((COLUMNS, ROWS), 0, tl.int32 if WHOLE_NUMBERS else tl.float32)
    for turn in range(1 if SPREAD else SPLITS):
        split = tl.program_id(1).to(tl.int64) if SPREAD else tl.cast(turn, tl.int64)
        first_step = (split * steps_per_split).to(tl.int32)
        end_step = tl.minimum(first_step + steps_per_split, STEPS)
        if GROUP is None:
            tile_codes = codes + (expert * N + first_column) * K
            total += _sum_steps(x_rows, tile_codes, has_column, first_step, end_step, K, STEP)
        else:
            PART: tl.constexpr = STEP * 4 // codes.dtype.element_ty.primitive_bitwidth
            tile_codes = codes + (expert * STEPS * N + first_column) * PART
            scales = group_scales + expert * (STEPS * STEP // PIECE) * N + column
            total += _sum_4_bit_steps(
                x_rows, tile_codes, scales, has_column, first_step, end_step, N, K, GROUP, PIECE, PART, STEP, STAGES
            )

    if SPREAD:
        at = (tl.program_id(1).to(tl.int64) * m + row) * N + column
        tl.store(sums + at, total, has_row & has_column)
    else:
        _finish(
            total, row, has_row, expert, column, has_column, column_scales, row_scales, bias, residual, out, multiplier,
            N,
        )  # fmt: skip


@triton.jit
def _sum_steps(x_rows, codes, has_column, first_step, end_step, K: tl.constexpr, STEP: tl.constexpr):
    """One split's sum, for codes that the tensor cores take as they are. `codes` starts at the tile."""
    ROWS: tl.constexpr = x_rows.shape[1]
    COLUMNS: tl.constexpr = has_column.shape[0]
    total = tl.full((COLUMNS, ROWS), 0, tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32)
    along = tl.arange(0, STEP)
    codes += tl.arange(0, COLUMNS)[:, None] * K + along[None, :]
    for step in range(first_step, end_step):
        start = tl.cast(step, tl.int64) * STEP
        inside = (start + along < K) | (K % STEP == 0)
        inputs = tl.load(x_rows + along[:, None] + start, inside[:, None], other=0.0)
        weights = tl.load(codes + start, has_column & inside[None, :], other=0.0)
        total = dot(weights, inputs, total)
    return total


@triton.jit
def _sum_4_bit_steps(
    x_rows, codes, scales, has_column, first_step, end_step, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    PIECE: tl.constexpr, PART: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One split's sum, for the lanes of nibbles.py. The tensor cores add up a piece, which is then scaled once."""
    ROWS: tl.constexpr = x_rows.shape[1]
    COLUMNS: tl.constexpr = has_column.shape[0]
    INT8: tl.constexpr = codes.dtype.element_ty == tl.int8
    PIECES_PER_STEP: tl.constexpr = STEP // PIECE
    PIECES_PER_GROUP: tl.constexpr = (GROUP + PIECE - 1) // PIECE
    PADDED: tl.constexpr = GROUP % PIECE != 0 or K % STEP != 0
    # Hopper waits after each product, so there a piece is one. Elsewhere, joining its parts would cost moves.
    PRODUCT: tl.constexpr = PIECE if cuda_capability_geq(9) else PART
    along = tl.arange(0, PRODUCT)[:, None]
    # As one range, the tile's lanes need fewer addresses. Triton 3.6 must then be told that rows are contiguous.
    in_tile = tl.reshape(tl.arange(0, COLUMNS * PART), (COLUMNS, PART))
    codes += tl.max_contiguous(tl.multiple_of(in_tile, (1, PART)), (1, PART))

    total = tl.full((COLUMNS, ROWS), 0, tl.float32)
    # Unless the loop names its stages, Triton does not load the scales ahead.
    for turn in tl.range(first_step, end_step, num_stages=STAGES):
        step = tl.cast(turn, tl.int64)
        lanes = tl.load(codes + step * (N * PART), has_column, other=0)
        for index in tl.static_range(PIECES_PER_STEP):
            piece = step * PIECES_PER_STEP + index
            group = piece // PIECES_PER_GROUP
            scale = tl.load(scales + piece * N, has_column, other=0)
            piece_sum = tl.full((COLUMNS, ROWS), 0, tl.int32 if INT8 else tl.float32)
            for in_piece in tl.static_range(0, PIECE, PRODUCT):
                in_group = piece % PIECES_PER_GROUP * PIECE + in_piece
                start = group * GROUP + in_group
                inside = (in_group + along < GROUP) & (start + along < K)
                inputs = tl.load(x_rows + along + start, inside | (not PADDED), other=0.0)
                weights = widen_nibbles(lanes, (index * PIECE + in_piece) // PART, PRODUCT // PART)
                piece_sum = dot(weights, inputs, piece_sum)
            total = tl.fma(piece_sum.to(tl.float32), scale, total)
    return total * (INT8_UNIT if INT8 else BF16_UNIT)


@triton.jit(do_not_specialize=["m"])
def _add_splits(
    sums, column_scales, row_scales, bias, residual, out, m, multiplier, N: tl.constexpr, SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.full((1,), tl.program_id(0), tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0, sums.dtype.element_ty)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * m.to(tl.int64) + row) * N + column, column < N, other=0)
    _finish(total, row, row < m, 0, column, column < N, column_scales, row_scales, bias, residual, out, multiplier, N)


@triton.jit
def _finish(
    total, row, has_row, expert, column, has_column, column_scales, row_scales, bias, residual, out, multiplier,
    N: tl.constexpr,
):  # fmt: skip
    """Scale the sums, add the bias and the residual, and store them."""
    y = total.to(tl.float32)
    if column_scales is not None:
        y *= widen(tl.load(column_scales + expert * N + column, has_column, other=0))
    if row_scales is not None:
        y *= widen(tl.load(row_scales + row, has_row, other=0))
    if bias is not None:
        y += tl.load(bias + column, has_column, other=0)
    at, inside = row * N + column, has_row & has_column
    if residual is not None:
        y = tl.load(residual + at, inside, other=0) + y * multiplier
    if out.dtype.element_ty == tl.bfloat16:
        y = narrow(y)
    tl.store(out + at, y, inside)


@triton.jit
def _find_tile(COLUMN_TILES: tl.constexpr):
    """Which tile of rows and which of columns this program computes."""
    row_tiles = tl.num_programs(0) // COLUMN_TILES
    band = tl.program_id(0) // (_BAND * COLUMN_TILES)
    in_band = tl.program_id(0) % (_BAND * COLUMN_TILES)
    first = band.to(tl.int64) * _BAND
    height = tl.minimum(row_tiles - first, _BAND).to(tl.int32)
    return first + in_band % height, (in_band // height).to(tl.int64)


@triton.jit
def find_rows(offsets, tile, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its first row, and the end of the expert's rows. A tile that is left over has no rows."""
    lane = tl.arange(0, LANES)
    starts = tl.load(offsets + lane, lane < EXPERTS, other=0).to(tl.int64)
    ends = tl.load(offsets + lane + 1, lane < EXPERTS, other=0).to(tl.int64)
    counts = (ends - starts + (ROWS - 1)) // ROWS
    passed = tl.cumsum(counts, 0)
    expert = tl.sum((passed <= tile).to(tl.int64))
    first = tl.sum(tl.where(lane == expert, starts + (tile - passed + counts) * ROWS, 0))
    return expert, first, tl.load(offsets + expert + 1, expert < EXPERTS, other=0).to(tl.int64)
