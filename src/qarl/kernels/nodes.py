"""A kernel as a node of autograd's graph, and what it keeps for its backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Keep = Callable[..., Sequence[Tensor]]
"""From a kernel's result and its inputs to the tensors that its backward needs."""


def apply(
    forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor | None, keep: Keep | None = None
) -> Tensor:
    """Run `forward(*inputs)`. `backward(grad, *kept)` gives each input's gradient. By default the inputs are kept."""
    if torch.is_grad_enabled():
        return _Node.apply(forward, backward, keep, *inputs)
    return forward(*inputs)


def compute_again(result: Tensor, from_kept: Callable[..., Tensor]) -> Tensor:
    """Let no later kernel keep `result`. The backward makes it again, from what its own kernel has kept."""
    node: Any = result.grad_fn
    if node is not None:
        node.compute_again = from_kept
    return result


class _Node(torch.autograd.Function):
    """`ctx` is the node, and so the `grad_fn` of the kernel's result."""

    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[..., Tensor],
        backward: Callable[..., Any],
        keep: Keep | None,
        *inputs: Tensor | None,
    ) -> Tensor:
        result = forward(*inputs)
        kept: list[Tensor | None] = list(keep(result, *inputs) if keep else inputs)
        ctx.sources = {}
        for index, tensor in enumerate(kept):
            if tensor is not None and hasattr(tensor.grad_fn, "compute_again"):
                ctx.sources[index] = tensor.grad_fn
                kept[index] = None
        ctx.save_for_backward(*kept)
        ctx.gradients = backward
        ctx.kept = None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept = _kept_by(ctx)
        ctx.kept = None
        return None, None, None, *ctx.gradients(grad.contiguous(), *kept)


def _kept_by(node: Any) -> list[Tensor]:
    # Hold them until the node's own backward: under `checkpoint`, saved tensors can be read only once.
    if node.kept is None:
        node.kept = list(node.saved_tensors)
        for index, source in node.sources.items():
            node.kept[index] = source.compute_again(*_kept_by(source))
    return node.kept
