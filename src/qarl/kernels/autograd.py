"""The kernels with gradients. The forward is the sampler's own; the backward is straight-through.

Weights are not autograd's leaves. Their gradients go straight to the masters' buffers, through `GradientBuffers`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.protocol import Kernels, PackedWeight
from qarl.records import Heads

# Logits computed at once, and logits kept for the backward. The rest are computed again there.
LOGITS_PER_CHUNK = 1 << 24
LOGITS_KEPT = 1 << 26


class GradientBuffers(Protocol):
    """Where the gradients of named weights are added."""

    def enter(self, block: str, x: Tensor) -> Tensor:
        """Every gradient of the block's weights is added before the backward passes the result."""

    def idle(self) -> None:
        """Stand in for a backward, on a rank that has none to run while others do."""

    def add(self, name: str, grad: Tensor, rows: Tensor | None = None) -> None: ...

    def add_product(self, name: str, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None: ...


@dataclass(frozen=True)
class Linear:
    """One GEMM, over one or several named matrices stacked along N."""

    widths: dict[str, int]
    weight: PackedWeight
    bias: Tensor | None
    sink: GradientBuffers | None = None


@dataclass(frozen=True)
class Norm:
    name: str
    weight: Tensor
    eps: float
    sink: GradientBuffers | None = None


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.gradients = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad.contiguous(), *ctx.saved_tensors)


def _apply(forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor | None) -> Tensor:
    return _Op.apply(forward, backward, *inputs) if torch.is_grad_enabled() else forward(*inputs)


def embed(table: Tensor, tokens: Tensor, name: str, sink: GradientBuffers | None) -> Tensor:
    rows = table[tokens].float()
    if sink is not None and torch.is_grad_enabled():
        rows = sink.enter(name, rows.requires_grad_())
        rows.register_hook(lambda grad: sink.add(f"{name}.weight", grad, tokens))
    return rows


def linear(
    kernels: Kernels,
    x: Tensor,
    layer: Linear,
    offsets: Tensor | None = None,
    residual: Tensor | None = None,
    multiplier: float = 1.0,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    def forward(x: Tensor, residual: Tensor | None) -> Tensor:
        return kernels.gemm(x, layer.weight, offsets, layer.bias, residual, multiplier, dtype)

    def backward(grad: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        scaled = grad if multiplier == 1 else grad * multiplier
        to_x = _linear_backward(kernels, scaled, x, layer, _dequantized(kernels, layer), offsets)
        return to_x, None if residual is None else grad

    return _apply(forward, backward, x, residual)


def _dequantized(kernels: Kernels, layer: Linear) -> Tensor:
    return kernels.dequantize(kernels.unpack(layer.weight), kernels.gradients.dtype)


def _linear_backward(
    kernels: Kernels, grad: Tensor, x: Tensor, layer: Linear, weight: Tensor, offsets: Tensor | None
) -> Tensor:
    """Rounding passes gradients through unchanged, and each side meets the other's rounded values."""
    grad = grad.to(weight.dtype)
    if layer.sink is not None:
        rounded = kernels.dequantize(kernels.quantize(x, layer.weight.scheme.inputs), weight.dtype)
        for name, part in zip(layer.widths, grad.split(list(layer.widths.values()), dim=1), strict=True):
            layer.sink.add_product(f"{name}.weight", part, rounded, offsets)
            if layer.bias is not None:
                layer.sink.add(f"{name}.bias", part.sum(0, dtype=torch.float32))
    return kernels.gradients.matmul(grad, weight, offsets)


def rms_norm(kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
    def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
        to_x, to_weight = kernels.gradients.rms_norm(grad, x, norm.weight, norm.eps)
        if norm.sink is not None:
            norm.sink.add(f"{norm.name}.weight", to_weight)
        return (to_x,)

    return _apply(lambda x: kernels.rms_norm(x, norm.weight, norm.eps), backward, x)


def attention(kernels: Kernels, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: Heads) -> Tensor:
    return _apply(
        lambda qkv: kernels.attention(qkv, rope, batch, cache, heads),
        lambda grad, qkv: [kernels.gradients.attention(grad, qkv, rope, batch, heads)],
        qkv,
    )


def swiglu(kernels: Kernels, gate_up: Tensor) -> Tensor:
    return _apply(kernels.swiglu, lambda grad, gate_up: [kernels.gradients.swiglu(grad, gate_up)], gate_up)


def route(kernels: Kernels, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    experts, weights = kernels.route(logits.detach(), top_k, renormalize)
    return experts, _apply(
        lambda _: weights.clone(),
        lambda grad, logits: [kernels.gradients.route(grad, logits, experts, renormalize)],
        logits,
    )


def dispatch(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """Copy each row to its `places`, of which `order` is the inverse."""
    return _apply(
        lambda x: x.index_select(0, order // places.shape[1]),
        lambda grad, _: [grad[places].sum(1, dtype=torch.float32)],
        x,
    )


def combine(
    kernels: Kernels, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float
) -> Tensor:
    return _apply(
        lambda outputs, weights, residual: kernels.combine(outputs, places, weights, residual, multiplier),
        lambda grad, outputs, weights, _: [
            *kernels.gradients.combine(grad * multiplier, outputs, places, weights),
            grad,
        ],
        outputs,
        weights,
        residual,
    )


def logprobs(kernels: Kernels, hidden: Tensor, head: Linear, tokens: Tensor, temperature: float) -> Tensor:
    """Each row's log-prob of its token. Memory is bounded by the chunk, in the backward too."""
    vocabulary = head.weight.shape[0]
    size = max(1, LOGITS_PER_CHUNK // vocabulary)
    chunks = [slice(start, start + size) for start in range(0, len(tokens), size)]
    room = LOGITS_KEPT // (size * vocabulary) if torch.is_grad_enabled() else 0
    kept: dict[int, Tensor] = {}

    def logits_of(rows: Tensor) -> Tensor:
        return kernels.gemm(rows, head.weight, dtype=torch.float32)

    def forward(hidden: Tensor) -> Tensor:
        result = hidden.new_empty(len(tokens), dtype=torch.float32)
        for index, rows in enumerate(chunks):
            logits = logits_of(hidden[rows])
            result[rows] = kernels.score(logits, temperature, tokens[rows]).logprobs
            if index < room:
                kept[index] = logits
        return result

    def backward(grad: Tensor, hidden: Tensor) -> tuple[Tensor]:
        weight, result = _dequantized(kernels, head), torch.empty_like(hidden)
        for index, rows in enumerate(chunks):
            logits = kept.pop(index) if index in kept else logits_of(hidden[rows])
            to_logits = kernels.gradients.score(grad[rows], logits, temperature, tokens[rows])
            result[rows] = _linear_backward(kernels, to_logits, hidden[rows], head, weight, None)
        return (result,)

    return _apply(forward, backward, hidden)
