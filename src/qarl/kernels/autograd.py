"""The kernels with gradients. The forward is the sampler's own, and the backward is straight-through.

Weights are not autograd's leaves. Their gradients are added straight to the learner's `GradientBuffers`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.protocol import GemmBackward, Kernels, PackedWeight, WeightBuffer

# How many logits are computed at once.
LOGITS_PER_CHUNK = 1 << 24
# How many are kept for the backward. The rest are computed again there.
LOGITS_KEPT = 1 << 26


class GradientBuffers(Protocol):
    """Where a backward adds the gradients of weights."""

    def buffer(self, name: str) -> WeightBuffer | None:
        """What to add a weight's gradient to. None if the weight is frozen."""

    def enter(self, block: str, x: Tensor) -> Tensor:
        """Mark a block's input. Once the backward is back at `x`, the block's gradients are complete."""

    def idle(self) -> None:
        """Stand in for a backward, on a rank that has none to run while others do."""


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
                buffer.index_add_(0, tokens, grad)

        rows = table[tokens].float()
        if self._buffers is not None and torch.is_grad_enabled():
            rows = self._buffers.enter(name, rows.requires_grad_())
            rows.register_hook(add_gradient)
        return rows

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

        def backward(grad: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
            grad_output = grad if multiplier == 1 else grad * multiplier
            products = self.kernels.gemm_backward(layer.weight)
            grad_x = self._linear_backward(products, layer, grad_output, x, offsets)
            return grad_x, None if residual is None else grad

        return _apply(forward, backward, x, residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            return self.kernels.rms_norm(x, norm.weight, norm.eps)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            grad_x, grad_weight = self.kernels.gradients.rms_norm(grad, x, norm.weight, norm.eps)
            self._add_gradient(f"{norm.name}.weight", grad_weight)
            return (grad_x,)

        return _apply(forward, backward, x)

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        def forward(qkv: Tensor) -> Tensor:
            return self.kernels.attention(qkv, rope, batch, cache, heads)

        def backward(grad: Tensor, qkv: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.attention(grad, qkv, rope, batch, heads),)

        return _apply(forward, backward, qkv)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        def backward(grad: Tensor, gate_up: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.swiglu(grad, gate_up),)

        return _apply(self.kernels.swiglu, backward, gate_up)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights. Only the weights have a gradient."""
        experts, weights = self.kernels.route(logits.detach(), top_k, renormalize)

        def forward(logits: Tensor) -> Tensor:
            return weights.clone()

        def backward(grad: Tensor, logits: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.route(grad, logits, experts, renormalize),)

        return experts, _apply(forward, backward, logits)

    def dispatch(self, x: Tensor, order: Tensor, places: Tensor) -> Tensor:
        """Copy each token's row to its `places`, one for each of its experts. `order` is the inverse of `places`."""
        top_k = places.shape[1]

        def forward(x: Tensor) -> Tensor:
            return x.index_select(0, order // top_k)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            return (grad[places].sum(1, dtype=torch.float32),)

        return _apply(forward, backward, x)

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
        """See `Kernels.combine`."""

        def forward(outputs: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
            return self.kernels.combine(outputs, places, weights, residual, multiplier)

        def backward(grad: Tensor, outputs: Tensor, weights: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
            grad_outputs, grad_weights = self.kernels.gradients.combine(grad * multiplier, outputs, places, weights)
            return grad_outputs, grad_weights, grad

        return _apply(forward, backward, outputs, weights, residual)

    def logprobs(self, hidden: Tensor, head: Linear, tokens: Tensor, temperature: float) -> Tensor:
        """Each row's log-prob of its token. Logits are made a chunk of rows at a time, in the backward too."""
        kernels = self.kernels
        vocab_size = head.weight.shape[0]
        chunk_rows = max(1, LOGITS_PER_CHUNK // vocab_size)
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(tokens), chunk_rows)]
        num_kept = LOGITS_KEPT // (chunk_rows * vocab_size) if torch.is_grad_enabled() else 0
        kept_logits: dict[int, Tensor] = {}

        def logits_of(rows: Tensor) -> Tensor:
            return kernels.gemm(rows, head.weight, dtype=torch.float32)

        def forward(hidden: Tensor) -> Tensor:
            logprobs = hidden.new_empty(len(tokens), dtype=torch.float32)
            for index, rows in enumerate(chunks):
                logits = logits_of(hidden[rows])
                logprobs[rows] = kernels.score(logits, temperature, tokens[rows]).logprobs
                if index < num_kept:
                    kept_logits[index] = logits
            return logprobs

        def backward(grad: Tensor, hidden: Tensor) -> tuple[Tensor]:
            products = kernels.gemm_backward(head.weight)
            grad_hidden = torch.empty_like(hidden)
            for index, rows in enumerate(chunks):
                logits = kept_logits.pop(index) if index in kept_logits else logits_of(hidden[rows])
                grad_logits = kernels.gradients.score(grad[rows], logits, temperature, tokens[rows])
                grad_hidden[rows] = self._linear_backward(products, head, grad_logits, hidden[rows], None)
            return (grad_hidden,)

        return _apply(forward, backward, hidden)

    def _linear_backward(
        self, products: GemmBackward, layer: Linear, grad: Tensor, x: Tensor, offsets: Tensor | None
    ) -> Tensor:
        """Add the gradients of the layer's matrices and biases, and return that of its input."""
        grad = grad.to(self.kernels.gradients.dtype)
        buffers = []
        for name, outputs in layer.outputs.items():
            buffer = self._buffer(f"{name}.weight")
            if buffer is not None:
                buffers.append((outputs, buffer))
            if layer.bias is not None:
                self._add_gradient(f"{name}.bias", grad[:, outputs].sum(0, dtype=torch.float32))
        if buffers:
            products.add_weight_gradient(grad, x, offsets, buffers)
        return products.input_gradient(grad, offsets)

    def _buffer(self, name: str) -> WeightBuffer | None:
        return None if self._buffers is None else self._buffers.buffer(name)

    def _add_gradient(self, name: str, grad: Tensor) -> None:
        buffer = self._buffer(name)
        if isinstance(buffer, Tensor):
            buffer.add_(grad)


def _apply(forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor | None) -> Tensor:
    """Run `forward(*inputs)`. `backward(grad, *inputs)` must give the gradient of each input."""
    if torch.is_grad_enabled():
        return _Function.apply(forward, backward, *inputs)
    return forward(*inputs)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.gradients = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad.contiguous(), *ctx.saved_tensors)
