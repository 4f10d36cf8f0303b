"""Muon: Nesterov momentum, orthogonalized matrix by matrix. A 3-D parameter is a stack of matrices, one per expert."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks

MOMENTUM = 0.95
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's quintic, as in `torch.optim.Muon`."""
ADAMW_RMS = 0.2
CPU_CHUNK_ELEMENTS = 1 << 22
GPU_CHUNK_ELEMENTS = 1 << 26
STRIP_ROWS = 144


def muon_update(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    momenta: Sequence[Tensor],
    *,
    lr: float,
    weight_decay: float,
    grad_multiplier: float,
    dtype: torch.dtype,
    ranks: Ranks = ALONE,
) -> None:
    """Update this rank's rows of `parameters` and `momenta` in place. Matrices of one shape go together, in chunks."""
    heights = map(sum, zip(*ranks.gather([len(parameter) for parameter in parameters]), strict=True))
    by_shape: dict[tuple[int, int, Ranks], list[tuple[Tensor, ...]]] = defaultdict(list)
    for height, *tensors in zip(heights, parameters, grads, momenta, strict=True):
        if tensors[0].ndim == 2:
            by_shape[height, tensors[0].shape[1], ranks].append(tuple(tensors))
        elif len(tensors[0]):
            # A stack's rows are whole experts, so they need no other rank.
            by_shape[tensors[0].shape[1], tensors[0].shape[2], ALONE] += zip(*tensors, strict=True)

    grad_share = (1 - MOMENTUM) * grad_multiplier
    for (height, width, holders), matrices in by_shape.items():
        first = matrices[0][0]
        size = holders.size * max((CPU_CHUNK_ELEMENTS if first.is_cpu else GPU_CHUNK_ELEMENTS) // (height * width), 1)
        workspace = first.new_empty((min(size, len(matrices)), *first.shape))
        step_size = lr * ADAMW_RMS * math.sqrt(max(height, width))
        for start in range(0, len(matrices), size):
            chunk = matrices[start : start + size]
            directions = workspace[: len(chunk)]
            for direction, (_, grad, momentum) in zip(directions, chunk, strict=True):
                direction.copy_(momentum).mul_(MOMENTUM).add_(grad, alpha=grad_share)
                momentum.copy_(direction)
                direction.mul_(MOMENTUM).add_(grad, alpha=grad_share)
            updates = _orthogonalize_rows(directions, height, holders, dtype)
            for update, (parameter, _, _) in zip(updates, chunk, strict=True):
                if weight_decay:
                    parameter.mul_(1 - lr * weight_decay)
                parameter.add_(update, alpha=-step_size)


def _orthogonalize_rows(own: Tensor, height: int, ranks: Ranks, dtype: torch.dtype) -> Tensor:
    """`own` is this rank's rows of several matrices. Each matrix goes whole to one rank, and its rows come back."""
    if ranks.size == 1:
        return orthogonalize(own, dtype)
    count, rows, _ = own.shape
    most_rows = -(-height // ranks.size)
    padded = F.pad(own.to(dtype), (0, 0, 0, most_rows - rows, 0, -count % ranks.size))
    whole = ranks.exchange(padded.unflatten(0, (ranks.size, -1))).transpose(0, 1).flatten(1, 2)
    whole[:, :height] = orthogonalize(whole[:, :height], dtype)
    return ranks.exchange(whole.unflatten(1, (ranks.size, -1)).transpose(0, 1)).flatten(0, 1)[:count, :rows]


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of `[batch, rows, columns]` matrices towards 1 by Newton-Schulz, computing in `dtype`.

    An iteration is `X <- Z X`, with `Z` a polynomial of the Gram matrix `G = X X^T` of the short side. The next `G` is
    `Z G Z`, so an oblong `X` need only be touched at the start and at the end. That magnifies the rounding of `G` by up
    to 3.4445^10, about 2e5, which fp32 bears and 16 bits do not: there, `G` is made afresh in every iteration.
    """
    short, long = sorted(matrices.shape[1:])
    tall = matrices.shape[1] > short
    stay_on_gram = dtype.itemsize >= 4 and long >= 1.25 * short
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)).to(dtype)
    for iterations in [ITERATIONS] if stay_on_gram else [1] * ITERATIONS:
        gram = _symmetric_product(x.mT, x) if tall else _symmetric_product(x, x.mT)
        total = factor = _polynomial(gram)
        for _ in range(iterations - 1):
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
            factor = _polynomial(gram)
            total = _symmetric_product(factor, total)
        x = x @ total if tall else total @ x
    return x


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    result = _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` where that is known to be symmetric: compute strips of the lower triangle, and mirror them."""
    batch, size, _ = left.shape
    strips = min(max(size // STRIP_ROWS, 1), 4)
    height = -(-size // strips)
    result = left.new_empty((batch, size, size))
    for top in range(0, size, height):
        bottom = top + height
        torch.bmm(left[:, top:bottom], right[:, :, :bottom], out=result[:, top:bottom, :bottom])
        result[:, :top, top:bottom] = result[:, top:bottom, :top].mT
    return result
