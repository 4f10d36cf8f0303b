"""The gated DeltaNet on Triton: the order of its launches, whose number does not grow with the batch."""

from functools import partial

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.delta_rows import gated_norm, mix
from qarl.kernels.cuda.delta_rows_gradient import activation_gradient, convolution_gradient, gated_norm_gradient
from qarl.kernels.cuda.delta_scans import scan, scan_gradient
from qarl.kernels.delta import DeltaGradients, DeltaHeads, DeltaWeights, States, Trace
from qarl.kernels.delta_gradient import gate_gradients, split_into_runs


class TritonDelta:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_states(self, num_slots: int, heads: DeltaHeads) -> States:
        return States.new(num_slots, heads, (heads.key_dim, heads.value_dim), self._device)

    def forward(
        self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, batch: TokenBatch, states: States, heads: DeltaHeads
    ) -> Tensor:
        outputs = _recur(qkvz, gates, weights, batch, states, heads, for_backward=False).outputs
        return gated_norm(outputs, qkvz, weights, heads)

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
        runs = split_into_runs(batch.groups, self._device)
        trace = _recur(qkvz, gates, weights, batch, states, heads, for_backward=True)
        assert trace.convolved is not None
        grad_qkvz = qkvz.new_empty(qkvz.shape)
        grad_outputs, grad_norm = gated_norm_gradient(grad, trace.outputs, qkvz, weights, heads, grad_qkvz)
        grad_heads, grad_logs = scan_gradient(grad_outputs, batch, runs, states, heads, trace)
        activation_gradient(grad_heads, trace.convolved, heads)
        grad_taps = convolution_gradient(trace.convolved, qkvz, weights.taps, batch, runs.followers, grad_qkvz)
        grad_gates, grad_a_log, grad_dt_bias = gate_gradients(grad_logs, gates, weights)
        return DeltaGradients(grad_qkvz, grad_gates, grad_taps, grad_a_log, grad_dt_bias, grad_norm)


def _recur(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    batch: TokenBatch,
    states: States,
    heads: DeltaHeads,
    for_backward: bool,
) -> Trace:
    """The forward, up to the gated norm."""
    trace = Trace.new(len(qkvz), states, heads, for_backward, partial(qkvz.new_empty, dtype=torch.float32))
    for of_prompt in (1, 0) if batch.has_prompts else (0,):
        mix(qkvz, gates, weights, batch, states, heads, trace, of_prompt)
        scan(batch, states, heads, trace, of_prompt)
    return trace
