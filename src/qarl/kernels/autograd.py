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
from qarl.kernels.protocol import Kernels, PackedWeight, WeightBuffer, WeightBuffers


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

        return _apply(forward, backward, x)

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
            grad_x = self._linear_backward(layer, grad_output, x, offsets)
            return grad_x, None if residual is None else grad

        return _apply(forward, backward, x, residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            return self.kernels.rms_norm(x, norm.weight, norm.eps)

        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
            grad_x, grad_weight = self.kernels.gradients.rms_norm(grad, x, norm.weight, norm.eps)
            self._add_gradient(f"{norm.name}.weight", grad_weight)
            return (grad_x,)

        return _apply_cheap(forward, backward, x)

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        def forward(qkv: Tensor) -> Tensor:
            return self.kernels.attention(qkv, rope, batch, cache, heads)

        def backward(grad: Tensor, qkv: Tensor, attended: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.attention(grad, qkv, attended, rope, batch, heads),)

        return _apply(forward, backward, qkv, with_result=True)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        def backward(grad: Tensor, gate_up: Tensor) -> tuple[Tensor]:
            return (self.kernels.gradients.swiglu(grad, gate_up),)

        return _apply_cheap(self.kernels.swiglu, backward, gate_up)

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
            return (self.kernels.gradients.dispatch(grad, places),)

        return _apply_cheap(forward, backward, x)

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

        return _apply(forward, backward, hidden)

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
            buffer.add_(grad)


def _apply(
    forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor | None, with_result: bool = False
) -> Tensor:
    """Run `forward(*inputs)`. `backward(grad, *inputs)` must give the gradient of each input.

    `with_result` adds the forward's result to the backward's arguments.
    """
    if torch.is_grad_enabled():
        return _Function.apply(forward, backward, with_result, *inputs)
    return forward(*inputs)


def _apply_cheap(forward: Callable[..., Tensor], backward: Callable[..., Any], x: Tensor) -> Tensor:
    """As `_apply`, but a kernel that reads the result does not keep it for the backward: it is computed again there."""
    result = _apply(forward, backward, x)
    node: Any = result.grad_fn
    if node is not None:
        node.compute_again = forward
    return result


class _Function(torch.autograd.Function):
    """`ctx` is the kernel's node in the graph, and so the `grad_fn` of its result."""

    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[..., Tensor],
        backward: Callable[..., Any],
        with_result: bool,
        *inputs: Tensor | None,
    ) -> Tensor:
        ctx.gradients = backward
        ctx.inputs = None
        ctx.cheap_nodes = {}
        kept = list(inputs)
        for index, x in enumerate(inputs):
            if x is not None and hasattr(x.grad_fn, "compute_again"):
                ctx.cheap_nodes[index] = x.grad_fn
                kept[index] = None
        result = forward(*inputs)
        if with_result:
            kept.append(result)
        ctx.save_for_backward(*kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _inputs_of(ctx)
        ctx.inputs = None
        return None, None, None, *ctx.gradients(grad.contiguous(), *inputs)


def _inputs_of(node: Any) -> list[Tensor]:
    # Hold them until the node's own backward: under `checkpoint`, saved tensors can be read only once.
    if node.inputs is None:
        node.inputs = list(node.saved_tensors)
        for index, source in node.cheap_nodes.items():
            node.inputs[index] = source.compute_again(*_inputs_of(source))
    return node.inputs
