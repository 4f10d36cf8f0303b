"""What comes before and after the gated DeltaNet's recurrence: the convolution, the gates and the norms.

A program takes one head of a tile of tokens. The tile's shape depends on the head's width alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.launch import launch, row_tile, tiles
from qarl.kernels.cuda.numerics import narrow, widen
from qarl.kernels.cuda.rowwise import times_sigmoid
from qarl.kernels.delta import L2_EPS, DeltaHeads, DeltaWeights, States, Trace

_L2_EPS = tl.constexpr(L2_EPS)
_TAIL_COLUMNS = 1024


def head_constants(heads: DeltaHeads) -> dict[str, int]:
    return {
        "KEY_HEADS": heads.num_key_heads,
        "VALUE_HEADS": heads.num_value_heads,
        "KEY_DIM": heads.key_dim,
        "VALUE_DIM": heads.value_dim,
    }


def mix(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    batch: TokenBatch,
    states: States,
    heads: DeltaHeads,
    trace: Trace,
    of_prompt: int,
) -> None:
    """Write the recurrence's inputs into `trace`, and then the new tails, for one round's segments."""
    count, stride = qkvz.shape
    rows, columns = row_tile(max(heads.key_dim, heads.value_dim))
    grid = tiles(count, rows), 2 * heads.num_key_heads + heads.num_value_heads
    launch(
        _delta_mix, grid, qkvz, gates, weights.taps, weights.a_log, weights.dt_bias, batch.layout, batch.spans,
        states.tails, trace.mixed, trace.factors, trace.convolved, count, of_prompt, **head_constants(heads),
        TAPS=heads.conv_size, ROWS=rows, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    launch(
        _save_tails, (len(batch.spans), tiles(heads.qkv_size, _TAIL_COLUMNS)), qkvz, batch.spans, states.tails,
        of_prompt, WIDTH=heads.qkv_size, STRIDE=stride, TAPS=heads.conv_size, COLUMNS=_TAIL_COLUMNS, num_warps=4,
    )  # fmt: skip


def gated_norm(outputs: Tensor, qkvz: Tensor, weights: DeltaWeights, heads: DeltaHeads) -> Tensor:
    count, stride = qkvz.shape
    result = torch.empty_like(outputs, dtype=torch.bfloat16)
    rows, columns = row_tile(heads.value_dim)
    launch(
        _gated_norm, (tiles(count, rows), heads.num_value_heads), outputs, qkvz, weights.norm_weight, result, count,
        float(weights.eps), HEADS=heads.num_value_heads, DIM=heads.value_dim, STRIDE=stride, ROWS=rows,
        COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return result


@triton.jit
def load_span(spans, segment):
    """The fields of a `Span`."""
    at = spans + tl.cast(segment, tl.int64) * 5
    first_row, length = tl.load(at).to(tl.int64), tl.load(at + 1).to(tl.int64)
    return first_row, length, tl.load(at + 2).to(tl.int64), tl.load(at + 3).to(tl.int64), tl.load(at + 4)


@triton.jit
def head_columns(head, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Where a head starts in a row of q, k and v, and its width."""
    values_before = tl.maximum(head - 2 * KEY_HEADS, 0)
    start = (head - values_before) * KEY_DIM + values_before * VALUE_DIM
    return start, tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)


@triton.jit
def _softplus(x):
    """max(x, 0) + ln(1 + e^-|x|), where ln(1 + y) = 2 atanh(y / (2 + y)). Adding 1 would round a small y away."""
    y = tl.exp(-tl.abs(x))
    z = y / (2 + y)
    series = tl.zeros_like(z)
    for term in tl.static_range(8):
        series = series * z * z + 1 / (15 - 2 * term)
    return tl.maximum(x, 0.0) + 2 * z * series


@triton.jit
def _load_input(
    qkvz, tails, first_row, slot, index, column, inside, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr
):
    """The convolution's input at an index of a span, in fp32. Those below 0 are in its slot."""
    own = tl.load(qkvz + (first_row + index) * STRIDE + column, inside & (index >= 0), other=0)
    at_tail = ((slot + 1) * (TAPS - 1) + index) * WIDTH + column
    earlier = tl.load(tails + at_tail, inside & (index < 0) & (slot > 0), other=0)
    return tl.where(index >= 0, widen(own), widen(earlier))


@triton.jit(do_not_specialize=["count", "of_prompt"])
def _delta_mix(
    qkvz, gates, taps, a_log, dt_bias, layout, spans, tails, mixed, factors, convolved, count, of_prompt,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    STRIDE: tl.constexpr = WIDTH + VALUE_HEADS * VALUE_DIM
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    first_row, _, slot, _, kind = load_span(spans, tl.load(layout + row * 3 + 2, row < count, other=0))
    is_due = (row < count) & (kind == of_prompt)
    start, dim = head_columns(head, KEY_HEADS, KEY_DIM, VALUE_DIM)
    channel = tl.arange(0, COLUMNS)[None, :]
    column, inside = start + channel, is_due & (channel < dim)

    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        index = row - first_row - (TAPS - 1 - tap)
        x = _load_input(qkvz, tails, first_row, slot, index, column, inside, WIDTH, STRIDE, TAPS)
        total += x * tl.load(taps + tap * WIDTH + column, channel < dim, other=0)
    if convolved is not None:
        tl.store(convolved + row * WIDTH + column, total, inside)

    activated = times_sigmoid(total, total)
    if head < 2 * KEY_HEADS:
        length = tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        activated *= length / tl.sqrt_rn(tl.sum(activated * activated, 1, keep_dims=True) + _L2_EPS)
    else:
        value_head = head - 2 * KEY_HEADS
        at_b = row * (2 * VALUE_HEADS) + value_head
        b, a = tl.load(gates + at_b, is_due, other=0), tl.load(gates + at_b + VALUE_HEADS, is_due, other=0)
        log_decay = -tl.exp(tl.load(a_log + value_head)) * _softplus(a + tl.load(dt_bias + value_head))
        tl.store(factors + at_b, times_sigmoid(1.0, b), is_due)
        tl.store(factors + at_b + VALUE_HEADS, tl.exp(log_decay), is_due)
    tl.store(mixed + row * WIDTH + column, activated, inside)


@triton.jit(do_not_specialize=["of_prompt"])
def _save_tails(
    qkvz, spans, tails, of_prompt, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr
):
    first_row, length, state_from, state_to, kind = load_span(spans, tl.program_id(0) + tl.arange(0, 1))
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < WIDTH) & (kind == of_prompt) & (state_to > 0)
    # Oldest first, since a tail may move up within its own slot.
    for place in tl.static_range(TAPS - 1):
        index = length - (TAPS - 1) + place
        x = _load_input(qkvz, tails, first_row, state_from, index, column, inside, WIDTH, STRIDE, TAPS)
        tl.debug_barrier()
        tl.store(tails + (state_to * (TAPS - 1) + place) * WIDTH + column, narrow(x), inside)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    outputs, qkvz, weight, result, count, eps, HEADS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    column, inside = tl.program_id(1).to(tl.int64) * DIM + channel, (row < count) & (channel < DIM)
    at = row * (HEADS * DIM) + column
    x = tl.load(outputs + at, inside, other=0)
    z = widen(tl.load(qkvz + row * STRIDE + (STRIDE - HEADS * DIM) + column, inside, other=0))
    normed = x / tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    gain = tl.load(weight + channel, channel < DIM, other=0)
    tl.store(result + at, narrow(normed * gain * times_sigmoid(z, z)), inside)
