"""The backward of delta_rows.py. Each program leaves its own part of a weight's gradient, so none needs atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.delta_rows import head_columns, head_constants, load_span
from qarl.kernels.cuda.launch import MOST_REGISTERS, launch, row_tile, tiles
from qarl.kernels.cuda.numerics import narrow, widen
from qarl.kernels.cuda.rowwise import times_sigmoid
from qarl.kernels.delta import L2_EPS, DeltaHeads, DeltaWeights

_L2_EPS = tl.constexpr(L2_EPS)
_CONVOLUTION_TILE = 64


def gated_norm_gradient(
    grad: Tensor, outputs: Tensor, qkvz: Tensor, weights: DeltaWeights, heads: DeltaHeads, grad_qkvz: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `outputs` and of the norm's weight. That of z goes into `grad_qkvz`."""
    count, stride = qkvz.shape
    rows, columns = row_tile(heads.value_dim)
    grid = tiles(count, rows), heads.num_value_heads
    grad_outputs = torch.empty_like(outputs)
    parts = outputs.new_empty(*grid, heads.value_dim)
    launch(
        _gated_norm_gradient, grid, grad, outputs, qkvz, weights.norm_weight, grad_outputs, grad_qkvz, parts, count,
        float(weights.eps), HEADS=heads.num_value_heads, DIM=heads.value_dim, STRIDE=stride, ROWS=rows,
        COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return grad_outputs, parts.sum((0, 1))


def activation_gradient(grad_heads: Tensor, convolved: Tensor, heads: DeltaHeads) -> None:
    """Replace `convolved` by its gradient, from those of each value head's q, k and v."""
    count = len(convolved)
    rows, columns = row_tile(max(heads.key_dim, heads.value_dim))
    grid = tiles(count, rows), 2 * heads.num_key_heads + heads.num_value_heads
    launch(
        _activation_gradient, grid, grad_heads, convolved, count, **head_constants(heads), ROWS=rows, COLUMNS=columns,
        num_warps=8,
    )  # fmt: skip


def convolution_gradient(
    grad: Tensor, qkvz: Tensor, taps: Tensor, batch: TokenBatch, followers: Tensor, grad_qkvz: Tensor
) -> Tensor:
    """The gradient of `taps`. That of q, k and v goes into `grad_qkvz`."""
    count, stride = qkvz.shape
    conv_size, width = taps.shape
    grid = tiles(count, _CONVOLUTION_TILE), tiles(width, _CONVOLUTION_TILE)
    parts = taps.new_empty(grid[0], conv_size, width)
    launch(
        _convolution_gradient, grid, grad, qkvz, taps, batch.layout, batch.spans, followers, grad_qkvz, parts, count,
        WIDTH=width, STRIDE=stride, TAPS=conv_size, TILE=_CONVOLUTION_TILE, num_warps=8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return parts.sum(0)


@triton.jit
def _silu_slope(x, sigmoid_x):
    return sigmoid_x * (1 + x * (1 - sigmoid_x))


@triton.jit(do_not_specialize=["count"])
def _gated_norm_gradient(
    grads, outputs, qkvz, weight, grad_outputs, grad_qkvz, parts, count, eps, HEADS: tl.constexpr, DIM: tl.constexpr,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    column, inside = tl.program_id(1).to(tl.int64) * DIM + channel, (row < count) & (channel < DIM)
    at, at_z = row * (HEADS * DIM) + column, row * STRIDE + (STRIDE - HEADS * DIM) + column
    x = tl.load(outputs + at, inside, other=0)
    grad = widen(tl.load(grads + at, inside, other=0))
    z = widen(tl.load(qkvz + at_z, inside, other=0))
    gain = tl.load(weight + channel, channel < DIM, other=0)

    # Rows past the end are zeros, which must not be divided by zero if eps is.
    inverse_size = tl.rsqrt(tl.where(row < count, tl.sum(x * x, 1, keep_dims=True) / DIM + eps, 1.0))
    normed = x * inverse_size
    sigmoid_z = times_sigmoid(1.0, z)
    tl.store(grad_qkvz + at_z, narrow(grad * normed * gain * _silu_slope(z, sigmoid_z)), inside)
    gated = grad * z * sigmoid_z
    tl.store(parts + tile * (HEADS * DIM) + column, tl.sum(gated * normed, 0, keep_dims=True), channel < DIM)
    along_x = tl.sum(gated * gain * normed, 1, keep_dims=True) / DIM
    tl.store(grad_outputs + at, (gated * gain - normed * along_x) * inverse_size, inside)


@triton.jit(do_not_specialize=["count"])
def _activation_gradient(
    grad_heads, convolved, count, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    PER_HEAD: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    COPIES: tl.constexpr = VALUE_HEADS // KEY_HEADS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    start, dim = head_columns(head, KEY_HEADS, KEY_DIM, VALUE_DIM)
    channel = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + start + channel, (row < count) & (channel < dim)
    x = tl.load(convolved + at, inside, other=0)
    sigmoid_x = times_sigmoid(1.0, x)

    grads = grad_heads + row * (VALUE_HEADS * PER_HEAD) + channel
    if head < 2 * KEY_HEADS:
        first_copy = head % KEY_HEADS * (COPIES * PER_HEAD) + head // KEY_HEADS * KEY_DIM
        grad = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for copy in tl.static_range(COPIES):
            grad += tl.load(grads + first_copy + copy * PER_HEAD, inside, other=0)
        activated = x * sigmoid_x
        square = tl.sum(activated * activated, 1, keep_dims=True) + _L2_EPS
        along = tl.sum(grad * activated, 1, keep_dims=True) / square
        grad = (grad - activated * along) * tl.rsqrt(square) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    else:
        grad = tl.load(grads + (head - 2 * KEY_HEADS) * PER_HEAD + 2 * KEY_DIM, inside, other=0)
    tl.store(convolved + at, grad * _silu_slope(x, sigmoid_x), inside)


@triton.jit(do_not_specialize=["count"])
def _convolution_gradient(
    grads, qkvz, taps, layout, spans, followers, grad_qkvz, parts, count, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    TAPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    row = tile * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < count) & (column < WIDTH)
    segment = tl.load(layout + row * 3 + 2, row < count, other=0)
    first_row, length, _, _, _ = load_span(spans, segment)
    num_followers = tl.load(followers + segment, row < count, other=0)
    x = widen(tl.load(qkvz + row * STRIDE + column, inside, other=0))

    grad_x = tl.full((TILE, TILE), 0, tl.float32)
    for distance in tl.static_range(TAPS):
        # The gradient of the tokens at this distance. Past the end of a prompt, each long enough response has one.
        past_end = row + distance - (first_row + length)
        grad = tl.load(grads + (row + distance) * WIDTH + column, inside & (past_end < 0), other=0)
        num_readers = tl.where(past_end >= 0, num_followers, 0)
        for reader in range(tl.max(num_readers)):
            exists = reader < num_readers
            reader_row, reader_length, _, _, _ = load_span(spans, tl.where(exists, segment + 1 + reader, 0))
            reads = inside & exists & (past_end < reader_length)
            grad += tl.load(grads + (reader_row + past_end) * WIDTH + column, reads, other=0)
        at_tap = (TAPS - 1 - distance) * WIDTH + column
        grad_x += grad * tl.load(taps + at_tap, column < WIDTH, other=0)
        tl.store(parts + tile * (TAPS * WIDTH) + at_tap, tl.sum(grad * x, 0, keep_dims=True), column < WIDTH)
    tl.store(grad_qkvz + row * STRIDE + column, narrow(grad_x), inside)
