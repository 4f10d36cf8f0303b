"""Norms, gates, and the routing and combining of experts. A tile's shape depends on the width alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.activations import GELU_CUBIC, GELU_LINEAR, ActivationName
from qarl.kernels.cuda.launch import MOST_REGISTERS, launch, power_of_two, row_tile, tiles, warps_for
from qarl.kernels.cuda.numerics import narrow, widen

_ELEMENTWISE_COLUMNS = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    count, width = x.shape
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    rows, columns = row_tile(width)
    launch(
        _rms_norm, (tiles(count, rows),), x, weight, out, count, float(eps), WIDTH=width, ROWS=rows, COLUMNS=columns,
        num_warps=warps_for(columns),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(values, weight, out, count, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = tl.load(values + at, inside, other=0)
    size = tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + at, narrow(x / size * tl.load(weight + column, column < WIDTH, other=0)), inside)


def swiglu(gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    rows, columns = row_tile(width, _ELEMENTWISE_COLUMNS)
    grid = tiles(count, rows), tiles(width, columns)
    launch(
        _swiglu, grid, gate_up, out, count, WIDTH=width, ACTIVATION=activation, ROWS=rows, COLUMNS=columns, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    gate_up, out, count, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gates, inside = gate_up + row * (2 * WIDTH) + column, (row < count) & (column < WIDTH)
    gate, up = widen(tl.load(gates, inside, other=0)), widen(tl.load(gates + WIDTH, inside, other=0))
    z, _ = sigmoid_input(gate, ACTIVATION)
    tl.store(out + row * WIDTH + column, narrow(times_sigmoid(gate, z) * up), inside)


@triton.jit
def sigmoid_input(x, ACTIVATION: tl.constexpr):
    """The `z` of activations.py, and its derivative."""
    if ACTIVATION == "gelu_tanh":
        bend = x * x * _GELU_CUBIC
        return x * (bend + _GELU_LINEAR), 3 * bend + _GELU_LINEAR
    else:
        return x, 1.0


@triton.jit
def times_sigmoid(x, z):
    return x / (1 + tl.exp(tl.minimum(-z, 87.0)))


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    count, width = x.shape
    out = x.new_empty(count, width)
    rows, columns = row_tile(width, _ELEMENTWISE_COLUMNS)
    launch(
        _sigmoid_gate, (tiles(count, rows), tiles(width, columns)), x, gate, out, count, WIDTH=width,
        ONE_GATE=gate.shape[1] == 1, ROWS=rows, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _sigmoid_gate(
    values, gates, out, count, WIDTH: tl.constexpr, ONE_GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = widen(tl.load(values + at, inside, other=0))
    gate = tl.load(gates + row, row < count, other=0) if ONE_GATE else tl.load(gates + at, inside, other=0)
    tl.store(out + at, narrow(times_sigmoid(x, widen(gate))), inside)


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    count, width = logits.shape
    experts = logits.new_empty(count, top_k, dtype=torch.int64)
    weights = logits.new_empty(count, top_k)
    rows, columns = row_tile(width)
    launch(
        _route, (tiles(count, rows),), logits, experts, weights, count, WIDTH=width, TOP_K=top_k,
        RENORMALIZE=renormalize, ROWS=rows, COLUMNS=columns, SLOTS=power_of_two(top_k), num_warps=8,
    )  # fmt: skip
    return experts, weights


@triton.jit(do_not_specialize=["count"])
def _route(
    logits, experts, weights, count, WIDTH: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, slot = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :]
    x = tl.load(logits + row * WIDTH + column, (row < count) & (column < WIDTH), other=0)
    ranked = tl.where(x == x, x, float("-inf"))
    free = tl.broadcast_to(column < WIDTH, (ROWS, COLUMNS))
    chosen, values = tl.full((ROWS, SLOTS), 0, tl.int64), tl.full((ROWS, SLOTS), float("-inf"), tl.float32)
    for rank in range(TOP_K):
        best = tl.max(tl.where(free, ranked, float("-inf")), 1, keep_dims=True)
        expert = tl.min(tl.where(free & (ranked == best), column, COLUMNS), 1, keep_dims=True)
        free &= column != expert
        chosen, values = tl.where(slot == rank, expert, chosen), tl.where(slot == rank, best, values)

    top = tl.max(values, 1, keep_dims=True)
    shares = tl.where(column < WIDTH, tl.exp(x - top), 0.0)
    if RENORMALIZE:
        shares = tl.where(free, 0.0, shares)
    at, inside = row * TOP_K + slot, (row < count) & (slot < TOP_K)
    tl.store(experts + at, chosen, inside)
    tl.store(weights + at, tl.exp(values - top) / tl.sum(shares, 1, keep_dims=True), inside)


def combine(outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
    count, width = residual.shape
    out = residual.new_empty(residual.shape)
    rows, columns = row_tile(width, _ELEMENTWISE_COLUMNS)
    launch(
        _combine, (tiles(count, rows), tiles(width, columns)), outputs, places, weights, residual, out, count,
        float(multiplier), WIDTH=width, TOP_K=places.shape[1], ROWS=rows, COLUMNS=columns, num_warps=8,
        maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _combine(
    outputs, places, weights, residual, out, count, multiplier, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for slot in range(TOP_K):
        place = tl.load(places + row * TOP_K + slot, row < count, other=0)
        weight = tl.load(weights + row * TOP_K + slot, row < count, other=0)
        total += widen(tl.load(outputs + place * WIDTH + column, inside, other=0)) * weight
    tl.store(out + at, tl.load(residual + at, inside, other=0) + total * multiplier, inside)
