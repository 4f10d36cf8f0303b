"""The backward of the row-wise kernels, each in one launch. No sum uses atomics, so a backward repeats in every bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda import rowwise
from qarl.kernels.cuda.attention_gradient import attention_gradient
from qarl.kernels.cuda.launch import BLOCK, launch, row_tile, tiles, warps_for
from qarl.kernels.cuda.numerics import narrow, widen
from qarl.kernels.cuda.rowwise import sigmoid_input, times_sigmoid
from qarl.kernels.gradients import Gradients
from qarl.kernels.heads import AttentionHeads

_ELEMENTWISE_COLUMNS = 1024
# How many tiles of rows one program of the norm's backward adds into its part of the weight's gradient.
_NORM_TILES = tl.constexpr(8)


class TritonGradients(Gradients):
    def add_rows(self, total: Tensor, rows: Tensor, grad: Tensor) -> None:
        # On a GPU this sorts the rows and adds in order, where `index_add_` uses atomics.
        total.index_put_((rows,), grad, accumulate=True)

    def rms_norm(self, grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        count, width = x.shape
        rows, columns = row_tile(width)
        grad_x = x.new_empty(count, width)
        parts = x.new_empty(tiles(count, rows * _NORM_TILES.value), width)
        launch(
            _rms_norm_gradient, (len(parts),), grad, x, weight, grad_x, parts, count, float(eps), WIDTH=width,
            ROWS=rows, COLUMNS=columns, num_warps=warps_for(columns),
        )  # fmt: skip
        return grad_x, parts.sum(0)

    def swiglu(self, grad: Tensor, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        count, width = grad.shape
        rows, columns = row_tile(width, _ELEMENTWISE_COLUMNS)
        out = gate_up.new_empty(gate_up.shape)
        grid = tiles(count, rows), tiles(width, columns)
        launch(
            _swiglu_gradient, grid, grad, gate_up, out, count, WIDTH=width, ACTIVATION=activation, ROWS=rows,
            COLUMNS=columns, num_warps=8,
        )  # fmt: skip
        return out

    def sigmoid_gate(self, grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
        count, width = x.shape
        rows, columns = row_tile(width)
        grad_x = x.new_empty(x.shape)
        grad_gate = gate.new_empty(gate.shape)
        launch(
            _sigmoid_gate_gradient, (tiles(count, rows),), grad, x, gate, grad_x, grad_gate, count, WIDTH=width,
            ONE_GATE=gate.shape[1] == 1, ROWS=rows, COLUMNS=columns, num_warps=warps_for(columns),
        )  # fmt: skip
        return grad_x, grad_gate

    def dispatch(self, grad: Tensor, places: Tensor) -> Tensor:
        ones = torch.ones_like(places, dtype=torch.float32)
        zeros = grad.new_zeros(len(places), grad.shape[1], dtype=torch.float32)
        return rowwise.combine(grad, places, ones, zeros, 1.0)

    def combine(self, grad: Tensor, outputs: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        count, width = grad.shape
        rows, columns = row_tile(width)
        grad_outputs = outputs.new_empty(outputs.shape)
        grad_weights = weights.new_empty(weights.shape)
        launch(
            _combine_gradient, (tiles(count, rows),), grad, outputs, places, weights, grad_outputs, grad_weights, count,
            WIDTH=width, TOP_K=places.shape[1], ROWS=rows, COLUMNS=columns, num_warps=warps_for(columns),
        )  # fmt: skip
        return grad_outputs, grad_weights

    def score(self, grad: Tensor, logits: Tensor, temperature: float, tokens: Tensor) -> Tensor:
        """In bf16, ready for the head's products. The probabilities are never stored."""
        count, width = logits.shape
        rows, columns = row_tile(width, BLOCK)
        out = logits.new_empty(count, width, dtype=torch.bfloat16)
        launch(
            _score_gradient, (tiles(count, rows),), grad, logits, tokens, out, count, 1 / temperature, WIDTH=width,
            ROWS=rows, COLUMNS=columns, num_warps=8,
        )  # fmt: skip
        return out

    def attention(
        self, grad: Tensor, qkv: Tensor, attended: Tensor, rope: Tensor, batch: TokenBatch, heads: AttentionHeads
    ) -> Tensor:
        return attention_gradient(grad, qkv, attended, rope, batch, heads)


@triton.jit(do_not_specialize=["count"])
def _rms_norm_gradient(
    grads, values, weight, grad_x, parts, count, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, other=0)
    grad_gain = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tile in range(_NORM_TILES):
        row = (program * _NORM_TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
        x = tl.load(values + at, inside, other=0)
        grad = widen(tl.load(grads + at, inside, other=0))
        mean_square = tl.sum(x * x, 1, keep_dims=True) / WIDTH
        # Rows past the end are zeros, which must not be divided by zero if eps is.
        inverse_size = tl.rsqrt(tl.where(row < count, mean_square + eps, 1.0))
        normed = x * inverse_size
        grad_normed = grad * gain
        along_x = tl.sum(grad_normed * normed, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + at, (grad_normed - normed * along_x) * inverse_size, inside)
        grad_gain += grad * normed
    tl.store(parts + program * WIDTH + column, tl.sum(grad_gain, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _swiglu_gradient(
    grads, gate_up, out, count, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at_gate, inside = row * (2 * WIDTH) + column, (row < count) & (column < WIDTH)
    grad = widen(tl.load(grads + row * WIDTH + column, inside, other=0))
    gate = widen(tl.load(gate_up + at_gate, inside, other=0))
    up = widen(tl.load(gate_up + at_gate + WIDTH, inside, other=0))
    z, slope = sigmoid_input(gate, ACTIVATION)
    sigmoid = times_sigmoid(1.0, z)
    activated = gate * sigmoid
    tl.store(out + at_gate, narrow(grad * up * (sigmoid + activated * (1 - sigmoid) * slope)), inside)
    tl.store(out + at_gate + WIDTH, narrow(grad * activated), inside)


@triton.jit(do_not_specialize=["count"])
def _sigmoid_gate_gradient(
    grads, values, gates, grad_x, grad_gates, count, WIDTH: tl.constexpr, ONE_GATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    gate = tl.load(gates + row, row < count, other=0) if ONE_GATE else tl.load(gates + at, inside, other=0)
    sigmoid = times_sigmoid(1.0, widen(gate))
    passed = widen(tl.load(grads + at, inside, other=0)) * sigmoid
    grad_gate = passed * widen(tl.load(values + at, inside, other=0)) * (1 - sigmoid)
    tl.store(grad_x + at, narrow(passed), inside)
    if ONE_GATE:
        tl.store(grad_gates + row, narrow(tl.sum(grad_gate, 1, keep_dims=True)), row < count)
    else:
        tl.store(grad_gates + at, narrow(grad_gate), inside)


@triton.jit(do_not_specialize=["count"])
def _combine_gradient(
    grads, outputs, places, weights, grad_outputs, grad_weights, count, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each row of `outputs` belongs to one token, so no two programs write it."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    grad = tl.load(grads + row * WIDTH + column, inside, other=0)
    for slot in range(TOP_K):
        at_slot = row * TOP_K + slot
        weight = tl.load(weights + at_slot, row < count, other=0)
        at_output = tl.load(places + at_slot, row < count, other=0) * WIDTH + column
        output = widen(tl.load(outputs + at_output, inside, other=0))
        tl.store(grad_outputs + at_output, narrow(grad * weight), inside)
        tl.store(grad_weights + at_slot, tl.sum(grad * output, 1, keep_dims=True), row < count)


@triton.jit(do_not_specialize=["count"])
def _score_gradient(
    grads, logits, tokens, out, count, inverse_temperature, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Reads a row twice: for the softmax's denominator, which each lane takes online, and to write the gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    # Rows past the end read the last one, and store nothing.
    at = tl.minimum(row, count - 1) * WIDTH + column
    # The tops start finite, so that a lane that has seen only -inf does not subtract it from itself.
    tops = tl.full((ROWS, COLUMNS), -1e30, tl.float32)
    masses = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        x = tl.load(logits + at + start, column < WIDTH - start, other=float("-inf"))
        new_tops = tl.maximum(tops, x)
        fade = tl.exp((tops - new_tops) * inverse_temperature)
        masses = masses * fade + tl.exp((x - new_tops) * inverse_temperature)
        tops = new_tops
    top = tl.max(tops, 1, keep_dims=True)
    inverse_mass = 1 / tl.sum(masses * tl.exp((tops - top) * inverse_temperature), 1, keep_dims=True)

    grad = tl.load(grads + row, row < count, other=0) * inverse_temperature
    token = tl.load(tokens + row, row < count, other=0).to(tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        x = tl.load(logits + at + start, column < WIDTH - start, other=float("-inf"))
        probabilities = tl.exp((x - top) * inverse_temperature) * inverse_mass
        one_hot = tl.where(column == token - start, 1.0, 0.0)
        tl.store(out + at + start, narrow(grad * (one_hot - probabilities)), (row < count) & (column < WIDTH - start))
