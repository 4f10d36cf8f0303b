"""The gated DeltaNet's recurrence, and the scans of its backward, which kernels/delta_gradient.py numbers.

One warp keeps a strip of a state in its registers, and takes it through a segment's tokens. A strip is whole along the
axis that the scan sums over, so no sum leaves the warp. Its tile is [heads, key channels, value channels], and has
several heads only if they are small.
"""

import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.delta_rows import head_constants, load_span
from qarl.kernels.cuda.launch import launch, power_of_two, tiles
from qarl.kernels.delta import CHECKPOINT_TOKENS, DeltaHeads, States, Trace
from qarl.kernels.delta_gradient import Runs

_STRIP_VALUES = 1024
_CHECKPOINT = tl.constexpr(CHECKPOINT_TOKENS)
# The inputs of the next tokens are fetched meanwhile, since a step is shorter than a read from memory.
_STAGES = tl.constexpr(4)


def scan(batch: TokenBatch, states: States, heads: DeltaHeads, trace: Trace, of_prompt: int) -> None:
    """Write the outputs of one round's segments into `trace`, and their states into the pool."""
    grid, constants = _strips(heads, whole_keys=True)
    launch(
        _delta_scan, (len(batch.spans), *grid), trace.mixed, trace.factors, batch.spans, states.recurrent,
        trace.outputs, trace.updates, trace.checkpoints, of_prompt, **constants,
    )  # fmt: skip


def scan_gradient(
    grad_outputs: Tensor, batch: TokenBatch, runs: Runs, states: States, heads: DeltaHeads, trace: Trace
) -> tuple[Tensor, Tensor]:
    """The gradients of each token's and value head's q, k and v, and those of `log(trace.factors)`."""
    count = len(grad_outputs)
    grad_heads = grad_outputs.new_empty(count, heads.num_value_heads, 2 * heads.key_dim + heads.value_dim)
    sums = grad_outputs.new_empty(runs.num_of_responses, *states.recurrent.shape[1:])
    shared = (grad_outputs, trace.mixed, trace.factors, trace.updates, batch.spans, grad_heads)

    grid, constants = _strips(heads, whole_keys=True)
    log_parts = grad_outputs.new_empty(count, grid[1], 2 * heads.num_value_heads)
    for start, stop in [(0, runs.num_of_responses), (runs.num_of_responses, len(runs.table))]:
        launch(
            _value_gradient, (stop - start, *grid), *shared, runs.table, sums, states.recurrent, trace.outputs,
            trace.checkpoints, log_parts, start, runs.num_of_responses, **constants,
        )  # fmt: skip

    grid, constants = _strips(heads, whole_keys=False)
    launch(_gradient_from_states, (len(batch.spans), *grid), *shared, states.recurrent, **constants)
    launch(_add_key_gradient, (len(runs.table), *grid), *shared, runs.table, sums, **constants)
    return grad_heads, log_parts.sum(1)


def _strips(heads: DeltaHeads, whole_keys: bool) -> tuple[tuple[int, int], dict[str, int]]:
    """How many tiles of heads and strips of a head there are, and the constants of a launch."""
    keys, values = power_of_two(heads.key_dim), power_of_two(heads.value_dim)
    if whole_keys:
        values = min(values, max(1, _STRIP_VALUES // keys))
    else:
        keys = min(keys, max(1, _STRIP_VALUES // values))
    num_heads = min(power_of_two(heads.num_value_heads), max(1, _STRIP_VALUES // (keys * values)))
    grid = tiles(heads.num_value_heads, num_heads), tiles(heads.key_dim, keys) * tiles(heads.value_dim, values)
    return grid, {**head_constants(heads), "HEADS": num_heads, "KEYS": keys, "VALUES": values, "num_warps": 1}


@triton.jit
def _tile(
    VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """This program's value heads, key channels and value channels, and the masks of its keys and of its values."""
    strip = tl.program_id(2).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None, None]
    key = strip * (KEYS if KEYS < KEY_DIM else 0) + tl.arange(0, KEYS)[None, :, None]
    value = strip * (VALUES if VALUES < VALUE_DIM else 0) + tl.arange(0, VALUES)[None, None, :]
    return head, key, value, (head < VALUE_HEADS) & (key < KEY_DIM), (head < VALUE_HEADS) & (value < VALUE_DIM)


@triton.jit
def _load_token(
    mixed, factors, row, head, key, value, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """A token's q, k, v, beta and decay. The compiler drops the loads that a scan does not use."""
    KEY_SIZE: tl.constexpr = KEY_HEADS * KEY_DIM
    inputs = mixed + row * (2 * KEY_SIZE + VALUE_HEADS * VALUE_DIM)
    at_q, is_head = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key, head < VALUE_HEADS
    q = tl.load(inputs + at_q, is_head & (key < KEY_DIM), other=0)
    k = tl.load(inputs + KEY_SIZE + at_q, is_head & (key < KEY_DIM), other=0)
    v = tl.load(inputs + 2 * KEY_SIZE + head * VALUE_DIM + value, is_head & (value < VALUE_DIM), other=0)
    betas = factors + row * (2 * VALUE_HEADS) + head
    return q, k, v, tl.load(betas, is_head, other=0), tl.load(betas + VALUE_HEADS, is_head, other=0)


@triton.jit
def _load_run(runs, index):
    """A row of `Runs.table`."""
    at = runs + index * 4
    return tl.load(at), tl.load(at + 1), tl.load(at + 2).to(tl.int64), tl.load(at + 3).to(tl.int64)


@triton.jit
def _load_state(states, slot, in_state, SLOT: tl.constexpr):
    state = tl.zeros(states.shape, tl.float32)
    if slot > 0:
        state = tl.load(states + slot * SLOT, in_state, other=0)
    return state


@triton.jit
def _add_up(sums, first_sum, end_sum, in_state, SLOT: tl.constexpr):
    """The gradient of a segment's last state: zeros for a response, and its responses' sums for a prompt."""
    total = tl.zeros(sums.shape, tl.float32)
    for index in range(first_sum, end_sum):
        total += tl.load(sums + index * SLOT, in_state, other=0)
    return total


@triton.jit(do_not_specialize=["of_prompt"])
def _delta_scan(
    mixed, factors, spans, states, outputs, updates, checkpoints, of_prompt, KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    first_row, length, state_from, state_to, kind = load_span(spans, tl.program_id(0))
    if kind != of_prompt:
        return
    head, key, value, is_key, is_value = _tile(VALUE_HEADS, KEY_DIM, VALUE_DIM, HEADS, KEYS, VALUES)
    at_state, in_state = (head * KEY_DIM + key) * VALUE_DIM + value, is_key & is_value
    state = _load_state(states + at_state, state_from, in_state, SLOT)
    for step in tl.range(length, num_stages=_STAGES):
        row = first_row + step
        q, k, v, beta, decay = _load_token(
            mixed, factors, row, head, key, value, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM
        )
        state *= decay
        update = (v - tl.sum(state * k, 1, keep_dims=True)) * beta
        state += k * update
        at = (row * VALUE_HEADS + head) * VALUE_DIM + value
        tl.store(outputs + at, tl.sum(state * q, 1, keep_dims=True), is_value)
        if updates is not None:
            tl.store(updates + at, update, is_value)
            if (row + 1) % _CHECKPOINT == 0:
                tl.store(checkpoints + row // _CHECKPOINT * SLOT + at_state, state, in_state)
    if state_to > 0:
        tl.store(states + state_to * SLOT + at_state, state, in_state)


@triton.jit(do_not_specialize=["first_run", "num_sums"])
def _value_gradient(
    grad_outputs, mixed, factors, updates, spans, grad_heads, runs, sums, states, outputs, checkpoints, log_parts,
    first_run, num_sums, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Scan 2."""
    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    run = tl.program_id(0).to(tl.int64) + first_run
    first_segment, end_segment, first_sum, end_sum = _load_run(runs, run)
    head, key, value, is_key, is_value = _tile(VALUE_HEADS, KEY_DIM, VALUE_DIM, HEADS, KEYS, VALUES)
    at_state, in_state = (head * KEY_DIM + key) * VALUE_DIM + value, is_key & is_value
    total = tl.full((HEADS, KEYS, VALUES), 0, tl.float32)
    for segment in range(first_segment, end_segment):
        first_row, length, _, state_to, _ = load_span(spans, segment)
        grad = _add_up(sums + at_state, first_sum, end_sum, in_state, SLOT)
        state = _load_state(states + at_state, state_to, in_state, SLOT)
        grad_log_decay = tl.sum(grad * state, 1, keep_dims=True)
        for step in tl.range(length, num_stages=_STAGES):
            row = first_row + length - 1 - step
            if (row + 1) % _CHECKPOINT == 0:
                checkpoint = tl.load(checkpoints + row // _CHECKPOINT * SLOT + at_state, in_state, other=0)
                grad_log_decay = tl.sum(grad * checkpoint, 1, keep_dims=True)
            q, k, v, beta, decay = _load_token(
                mixed, factors, row, head, key, value, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM
            )
            at = (row * VALUE_HEADS + head) * VALUE_DIM + value
            grad_output = tl.load(grad_outputs + at, is_value, other=0)
            grad += q * grad_output
            grad_update = tl.sum(grad * k, 1, keep_dims=True)
            grad_value = grad_update * beta
            grad = (grad - k * grad_value) * decay
            grad_q = grad_heads + (row * VALUE_HEADS + head) * (2 * KEY_DIM + VALUE_DIM)
            tl.store(grad_q + 2 * KEY_DIM + value, grad_value, is_value)

            grad_log_beta = grad_update * tl.load(updates + at, is_value, other=0)
            grad_log_decay += grad_output * tl.load(outputs + at, is_value, other=0) - grad_value * v
            parts = log_parts + (row * tl.num_programs(2) + tl.program_id(2)) * (2 * VALUE_HEADS) + head
            tl.store(parts, tl.sum(grad_log_beta, 2, keep_dims=True), head < VALUE_HEADS)
            tl.store(parts + VALUE_HEADS, tl.sum(grad_log_decay, 2, keep_dims=True), head < VALUE_HEADS)
        total += grad
    if run < num_sums:
        tl.store(sums + run * SLOT + at_state, total, in_state)


@triton.jit
def _gradient_from_states(
    grad_outputs, mixed, factors, updates, spans, grad_heads, states, KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """Scan 3."""
    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    first_row, length, state_from, _state_to, _kind = load_span(spans, tl.program_id(0))
    head, key, value, is_key, is_value = _tile(VALUE_HEADS, KEY_DIM, VALUE_DIM, HEADS, KEYS, VALUES)
    at_state = (head * KEY_DIM + key) * VALUE_DIM + value
    state = _load_state(states + at_state, state_from, is_key & is_value, SLOT)
    for step in tl.range(length, num_stages=_STAGES):
        row = first_row + step
        _, k, _, _, decay = _load_token(
            mixed, factors, row, head, key, value, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM
        )
        at = (row * VALUE_HEADS + head) * VALUE_DIM + value
        grad_q = grad_heads + (row * VALUE_HEADS + head) * (2 * KEY_DIM + VALUE_DIM)
        grad_value = tl.load(grad_q + 2 * KEY_DIM + value, is_value, other=0)
        state *= decay
        tl.store(grad_q + KEY_DIM + key, -tl.sum(state * grad_value, 2, keep_dims=True), is_key)
        state += k * tl.load(updates + at, is_value, other=0)
        grad_output = tl.load(grad_outputs + at, is_value, other=0)
        tl.store(grad_q + key, tl.sum(state * grad_output, 2, keep_dims=True), is_key)


@triton.jit
def _add_key_gradient(
    grad_outputs, mixed, factors, updates, spans, grad_heads, runs, sums, KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """Scan 4."""
    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    first_segment, end_segment, first_sum, end_sum = _load_run(runs, tl.program_id(0).to(tl.int64))
    head, key, value, is_key, is_value = _tile(VALUE_HEADS, KEY_DIM, VALUE_DIM, HEADS, KEYS, VALUES)
    at_state = (head * KEY_DIM + key) * VALUE_DIM + value
    for segment in range(first_segment, end_segment):
        first_row, length, _state_from, _state_to, _kind = load_span(spans, segment)
        grad = _add_up(sums + at_state, first_sum, end_sum, is_key & is_value, SLOT)
        for step in tl.range(length, num_stages=_STAGES):
            row = first_row + length - 1 - step
            q, k, _, _, decay = _load_token(
                mixed, factors, row, head, key, value, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM
            )
            at = (row * VALUE_HEADS + head) * VALUE_DIM + value
            grad_q = grad_heads + (row * VALUE_HEADS + head) * (2 * KEY_DIM + VALUE_DIM)
            grad += q * tl.load(grad_outputs + at, is_value, other=0)
            grad_key = tl.sum(grad * tl.load(updates + at, is_value, other=0), 2, keep_dims=True)
            tl.store(grad_q + KEY_DIM + key, tl.load(grad_q + KEY_DIM + key, is_key, other=0) + grad_key, is_key)
            grad = (grad - k * tl.load(grad_q + 2 * KEY_DIM + value, is_value, other=0)) * decay
