"""The kernels with gradients. The forward is the sampler's own, and the backward is straight-through.

Weights are not autograd's leaves. Their gradients are added straight to the learner's `GradientBuffers`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.delta import DeltaHeads, DeltaWeights, States
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.nodes import apply, compute_again
from qarl.kernels.protocol import Kernels, PackedWeight, WeightBuffer, WeightBuffers
from qarl.quant.formats import INT8


class GradientBuffers(Protocol):
    """Where a backward adds the gradients of weights."""

    def buffer(self, name: str) -> WeightBuffer | None:
        """What to add a weight's gradient to. None if the weight is frozen."""

    def enter(self, block: str, x: Tensor) -> Tensor:
        """Mark a block's input. Once the backward is back at `x`, the block's gradients are complete."""


@dataclass(frozen=True)
class Linear:
    """The weights of one GEMM: one matrix, or several stacked along the outputs."""

    outputs: Mapping[str, slice]
    """Which outputs belong to each matrix, by its name."""
    weight: PackedWeight
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    name: str
    weight: Tensor
    eps: float


class Ops:
    """What layers are built from. Each method runs a kernel and, if gradients are on, records its backward."""

    def __init__(self, kernels: Kernels, buffers: GradientBuffers | None) -> None:
        self.kernels = kernels
        self._buffers = buffers

    def enter(self, block: str, x: Tensor) -> Tensor:
        """See `GradientBuffers.enter`."""
        if self._buffers is None or not torch.is_grad_enabled():
            return x
        return self._buffers.enter(block, x)

    def embed(self, table: Tensor, tokens: Tensor, name: str) -> Tensor:
        def add_gradient(grad: Tensor) -> None:
            buffer = self._buffer(f"{name}.weight")
            if isinstance(buffer, Tensor):
                self.kernels.gradients.add_rows(buffer, tokens, grad)

        rows = table[tokens].float()
        if self._buffers is not None and torch.is_grad_enabled():
            rows = self._buffers.enter(name, rows.requires_grad_())
            rows.register_hook(add_gradient)
        return rows

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, where a row may be taken several times."""

        def forward(x: Tensor) -> Tensor:
            return x.index_select(0, rows)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            grad_x = torch.zeros_like(x)
            self.kernels.gradients.add_rows(grad_x, rows, grad)
            return (grad_x,)

        return apply(forward, backward, x)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        offsets: Tensor | None = None,
        residual: Tensor | None = None,
        multiplier: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """See `Kernels.gemm`."""

        def forward(x: Tensor, residual: Tensor | None) -> Tensor:
            return self.kernels.gemm(x, layer.weight, offsets, layer.bias, residual, multiplier, dtype)

        has_residual = residual is not None

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
            grad_output = grad if multiplier == 1 else grad * multiplier
            grad_x = self._linear_backward(layer, grad_output, x, offsets)
            return grad_x, grad if has_residual else None

        return apply(forward, backward, x, residual, keep=lambda result, x, residual: (x,))

    def gate_up(self, x: Tensor, layer: Linear, most_bytes: int) -> Tensor:
        """`linear`, for the largest result in a layer. Above `most_bytes`, an int8 GEMM may run again in its place."""
        result = self.linear(x, layer)
        is_cheap = layer.weight.scheme.activations is INT8
        if is_cheap and self.kernels.gradients.saves_memory and result.nbytes > most_bytes:
            compute_again(result, lambda x: self.kernels.gemm(x, layer.weight, bias=layer.bias))
        return result

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            return self.kernels.rms_norm(x, norm.weight, norm.eps)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            grad_x, grad_weight = self.kernels.gradients.rms_norm(grad, x, norm.weight, norm.eps)
            self._add_gradient(f"{norm.name}.weight", grad_weight)
            return (grad_x,)

        def keep_result(result: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            mean_square = torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1]
            return result, (mean_square + norm.eps).sqrt()

        def backward_from_result(grad: Tensor, result: Tensor, rms: Tensor) -> tuple[Tensor]:
            return backward(grad, result.float().div_(norm.weight).mul_(rms))

        # The result is half the size of the input, and gives it back closely enough unless a weight is zero.
        if torch.is_grad_enabled() and self.kernels.gradients.saves_memory and norm.weight.all():
            return apply(forward, backward_from_result, x, keep=keep_result)
        return compute_again(apply(forward, backward, x), forward)

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        def forward(qkv: Tensor) -> Tensor:
            return self.kernels.attention(qkv, rope, batch, cache, heads)

        def backward(grad: Tensor, qkv: Tensor, attended: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.attention(grad, qkv, attended, rope, batch, heads),)

        return apply(forward, backward, qkv, keep=lambda attended, qkv: (qkv, attended))

    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, batch: TokenBatch, states: States, heads: DeltaHeads
    ) -> Tensor:
        """See `DeltaKernels.forward`."""

        def forward(qkvz: Tensor, gates: Tensor) -> Tensor:
            return self.kernels.delta.forward(qkvz, gates, weights, batch, states, heads)

        def backward(grad: Tensor, qkvz: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
            grads = self.kernels.delta.backward(grad, qkvz, gates, weights, batch, states, heads)
            self._add_gradient(f"{weights.name}.conv1d.weight", grads.taps.T)
            self._add_gradient(f"{weights.name}.A_log", grads.a_log)
            self._add_gradient(f"{weights.name}.dt_bias", grads.dt_bias)
            self._add_gradient(f"{weights.name}.norm.weight", grads.norm_weight)
            return grads.qkvz, grads.gates

        return apply(forward, backward, qkvz, gates)

    def swiglu(self, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        def forward(gate_up: Tensor) -> Tensor:
            return self.kernels.swiglu(gate_up, activation)

        def backward(grad: Tensor, gate_up: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.swiglu(grad, gate_up, activation),)

        return compute_again(apply(forward, backward, gate_up), forward)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """See `Kernels.sigmoid_gate`."""
        forward = self.kernels.sigmoid_gate
        result = apply(forward, self.kernels.gradients.sigmoid_gate, x.contiguous(), gate.contiguous())
        return compute_again(result, forward)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights. Only the weights have a gradient."""
        experts, weights = self.kernels.route(logits.detach(), top_k, renormalize)

        def forward(logits: Tensor) -> Tensor:
            return weights.clone()

        def backward(grad: Tensor, logits: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.route(grad, logits, experts, renormalize),)

        return experts, apply(forward, backward, logits)

    def dispatch(self, x: Tensor, order: Tensor, places: Tensor) -> Tensor:
        """Copy each token's row to its `places`, one for each of its experts. `order` is the inverse of `places`."""
        top_k = places.shape[1]

        def forward(x: Tensor) -> Tensor:
            return x.index_select(0, order // top_k)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.dispatch(grad, places),)

        return compute_again(apply(forward, backward, x), forward)

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
        """See `Kernels.combine`."""

        def forward(outputs: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
            return self.kernels.combine(outputs, places, weights, residual, multiplier)

        def backward(grad: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
            grad_outputs, grad_weights = self.kernels.gradients.combine(grad * multiplier, outputs, places, weights)
            return grad_outputs, grad_weights, grad

        return apply(forward, backward, outputs, weights, residual, keep=lambda *_: (outputs, weights))

    def logprobs(self, hidden: Tensor, head: Linear, tokens: Tensor, temperature: float) -> Tensor:
        """Each row's log-prob of its token. Logits are made a chunk of rows at a time, in the backward too."""
        head_backward = self.kernels.head_backward(head.weight, temperature)
        chunk_rows = head_backward.rows_per_chunk
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(tokens), chunk_rows)]
        needs_backward = torch.is_grad_enabled()

        def forward(hidden: Tensor) -> Tensor:
            logprobs = hidden.new_empty(len(tokens), dtype=torch.float32)
            for chunk, rows in enumerate(chunks):
                logits = self.kernels.gemm(hidden[rows], head.weight, dtype=torch.float32)
                scores = self.kernels.score(logits, temperature, tokens[rows])
                logprobs[rows] = scores.logprobs
                if needs_backward:
                    head_backward.keep(chunk, logits, scores)
                del logits  # So that the next chunk's can take their memory.
            return logprobs

        def backward(grad: Tensor, hidden: Tensor) -> tuple[Tensor]:
            buffers = self._weight_buffers(head)
            grad_hidden = torch.empty_like(hidden)
            for chunk, rows in enumerate(chunks):
                grad_hidden[rows] = head_backward.backward(chunk, grad[rows], hidden[rows], tokens[rows], buffers)
            head_backward.finish()
            return (grad_hidden,)

        return apply(forward, backward, hidden)

    def _linear_backward(self, layer: Linear, grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
        """Add the gradients of the layer's matrices and biases, and return that of its input."""
        products = self.kernels.gemm_backward(layer.weight)
        grad = self.kernels.gradients.for_products(grad)
        if layer.bias is not None:
            for name, outputs in layer.outputs.items():
                self._add_gradient(f"{name}.bias", grad[:, outputs].sum(0, dtype=torch.float32))
        if buffers := self._weight_buffers(layer):
            products.add_weight_gradient(grad, x, offsets, buffers)
        return products.input_gradient(grad, offsets)

    def _weight_buffers(self, layer: Linear) -> WeightBuffers:
        buffers = []
        for name, outputs in layer.outputs.items():
            buffer = self._buffer(f"{name}.weight")
            if buffer is not None:
                buffers.append((outputs, buffer))
        return buffers

    def _buffer(self, name: str) -> WeightBuffer | None:
        return None if self._buffers is None else self._buffers.buffer(name)

    def _add_gradient(self, name: str, grad: Tensor) -> None:
        buffer = self._buffer(name)
        if isinstance(buffer, Tensor):
            buffer.add_(grad.view_as(buffer))
