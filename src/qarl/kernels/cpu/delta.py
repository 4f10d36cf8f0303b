"""The gated DeltaNet on the CPU. csrc/kernels.h describes the buffers."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor, bfloat16, float32

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cpu.memory import empty
from qarl.kernels.cpu.native import address
from qarl.kernels.delta import DeltaGradients, DeltaHeads, DeltaWeights, States, Trace
from qarl.kernels.delta_gradient import gate_gradients, split_into_runs

# Each block of rows sums the weights' gradients by itself, so the result does not depend on the threads.
_ROWS_PER_BLOCK = 64


class CpuDelta:
    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def new_states(self, num_slots: int, heads: DeltaHeads) -> States:
        state_size = self._native.delta_state_size(heads.key_dim, heads.value_dim)
        return States.new(num_slots, heads, (state_size,), torch.device("cpu"))

    def forward(
        self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, batch: TokenBatch, states: States, heads: DeltaHeads
    ) -> Tensor:
        outputs = self._recur(qkvz, gates, weights, batch, states, heads, for_backward=False).outputs
        result = empty(*outputs.shape, dtype=bfloat16)
        self._native.gated_norm(
            outputs.data_ptr(), qkvz.data_ptr(), *qkvz.shape, heads.num_value_heads, heads.value_dim,
            address(weights.norm_weight, float32), weights.eps, result.data_ptr(),
        )  # fmt: skip
        return result

    def backward(
        self,
        grad: Tensor,
        qkvz: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: TokenBatch,
        states: States,
        heads: DeltaHeads,
    ) -> DeltaGradients:
        tokens = len(qkvz)
        blocks = tokens // _ROWS_PER_BLOCK + 1
        runs = split_into_runs(batch.groups, qkvz.device)
        trace = self._recur(qkvz, gates, weights, batch, states, heads, for_backward=True)

        grad_qkvz = empty(*qkvz.shape, dtype=bfloat16)
        grad_outputs = empty(*trace.outputs.shape, dtype=float32)
        grad_norm = empty(blocks, heads.value_dim, dtype=float32)
        self._native.gated_norm_gradient(
            address(grad, bfloat16), trace.outputs.data_ptr(), qkvz.data_ptr(), *qkvz.shape, heads.num_value_heads,
            heads.value_dim, weights.norm_weight.data_ptr(), weights.eps, grad_outputs.data_ptr(),
            grad_qkvz.data_ptr(), blocks, grad_norm.data_ptr(),
        )  # fmt: skip

        sums = empty(runs.num_of_responses, *states.recurrent.shape[1:], dtype=float32)
        grad_heads = empty(tokens, heads.num_value_heads, 2 * heads.key_dim + heads.value_dim, dtype=float32)
        grad_logs = empty(*gates.shape, dtype=float32)
        self._native.delta_scan_gradient(
            grad_outputs.data_ptr(), trace.mixed.data_ptr(), trace.factors.data_ptr(), tokens, *_sizes(heads),
            batch.spans.data_ptr(), runs.table.data_ptr(), runs.num_of_responses, len(runs.table),
            states.recurrent.data_ptr(), trace.outputs.data_ptr(), address(trace.updates, float32),
            address(trace.checkpoints, float32), sums.data_ptr(), grad_heads.data_ptr(), grad_logs.data_ptr(),
        )  # fmt: skip

        grad_taps = empty(blocks, *weights.taps.shape, dtype=float32)
        convolved = address(trace.convolved, float32)
        self._native.delta_activation_gradient(grad_heads.data_ptr(), tokens, *_sizes(heads), convolved)
        self._native.convolution_gradient(
            convolved, qkvz.data_ptr(), *qkvz.shape, heads.qkv_size, heads.conv_size, weights.taps.data_ptr(),
            batch.layout.data_ptr(), batch.spans.data_ptr(), runs.followers.data_ptr(), grad_qkvz.data_ptr(), blocks,
            grad_taps.data_ptr(),
        )  # fmt: skip
        grad_gates, grad_a_log, grad_dt_bias = gate_gradients(grad_logs, gates, weights)
        return DeltaGradients(grad_qkvz, grad_gates, grad_taps.sum(0), grad_a_log, grad_dt_bias, grad_norm.sum(0))

    def _recur(
        self,
        qkvz: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: TokenBatch,
        states: States,
        heads: DeltaHeads,
        for_backward: bool,
    ) -> Trace:
        """The forward, up to the gated norm."""
        tokens = len(qkvz)
        trace = Trace.new(tokens, states, heads, for_backward, partial(empty, dtype=float32))
        self._native.delta_mix(
            address(qkvz, bfloat16), address(gates, float32), tokens, *_sizes(heads), heads.conv_size,
            address(weights.taps, float32), address(weights.a_log, float32), address(weights.dt_bias, float32),
            batch.layout.data_ptr(), batch.spans.data_ptr(), len(batch.spans), states.tails.data_ptr(),
            trace.mixed.data_ptr(), trace.factors.data_ptr(), address(trace.convolved, float32),
        )  # fmt: skip
        self._native.delta_scan(
            trace.mixed.data_ptr(), trace.factors.data_ptr(), tokens, *_sizes(heads), batch.spans.data_ptr(),
            len(batch.spans), states.recurrent.data_ptr(), trace.outputs.data_ptr(), address(trace.updates, float32),
            address(trace.checkpoints, float32),
        )  # fmt: skip
        return trace


def _sizes(heads: DeltaHeads) -> tuple[int, int, int, int]:
    return heads.num_key_heads, heads.num_value_heads, heads.key_dim, heads.value_dim
