"""Muon: Nesterov momentum, orthogonalized matrix by matrix. A 3-D parameter is a stack of matrices, one per expert."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks

MOMENTUM = 0.95
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's quintic, as in `torch.optim.Muon`."""
ADAMW_RMS = 0.2
"""The typical size of AdamW's update. Matching it lets one learning rate serve both."""
CPU_CHUNK_ELEMENTS = 1 << 22
GPU_CHUNK_ELEMENTS = 1 << 26
STRIP_ROWS = 144


class _Matrix(NamedTuple):
    parameter: Tensor
    grad: Tensor
    momentum: Tensor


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
    grad_share = (1 - MOMENTUM) * grad_multiplier
    for (height, width, holders), matrices in _by_shape(parameters, grads, momenta, ranks).items():
        first = matrices[0].parameter
        most_elements = CPU_CHUNK_ELEMENTS if first.is_cpu else GPU_CHUNK_ELEMENTS
        chunk_size = holders.size * max(most_elements // (height * width), 1)
        workspace = first.new_empty((min(chunk_size, len(matrices)), *first.shape))
        step_size = lr * ADAMW_RMS * math.sqrt(max(height, width))
        for start in range(0, len(matrices), chunk_size):
            chunk = matrices[start : start + chunk_size]
            directions = workspace[: len(chunk)]
            for direction, matrix in zip(directions, chunk, strict=True):
                # The momentum is stored in bf16, so update it in the fp32 workspace. Then take Nesterov's look ahead.
                direction.copy_(matrix.momentum).mul_(MOMENTUM).add_(matrix.grad, alpha=grad_share)
                matrix.momentum.copy_(direction)
                direction.mul_(MOMENTUM).add_(matrix.grad, alpha=grad_share)
            updates = _orthogonalize_rows(directions, height, holders, dtype)
            for update, matrix in zip(updates, chunk, strict=True):
                if weight_decay:
                    matrix.parameter.mul_(1 - lr * weight_decay)
                matrix.parameter.add_(update, alpha=-step_size)


def _by_shape(
    parameters: Sequence[Tensor], grads: Sequence[Tensor], momenta: Sequence[Tensor], ranks: Ranks
) -> dict[tuple[int, int, Ranks], list[_Matrix]]:
    """The matrices, by their whole height, their width, and the ranks that hold their rows."""
    rows_on_each_rank = ranks.gather([len(parameter) for parameter in parameters])
    by_shape = defaultdict(list)
    for index, parameter in enumerate(parameters):
        grad, momentum = grads[index], momenta[index]
        if parameter.ndim == 2:
            height = sum(rows[index] for rows in rows_on_each_rank)
            by_shape[height, parameter.shape[1], ranks].append(_Matrix(parameter, grad, momentum))
            continue
        # Experts are sharded whole, so they need no other rank.
        _, height, width = parameter.shape
        for expert in range(len(parameter)):
            by_shape[height, width, ALONE].append(_Matrix(parameter[expert], grad[expert], momentum[expert]))
    return by_shape


def _orthogonalize_rows(own: Tensor, height: int, ranks: Ranks, dtype: torch.dtype) -> Tensor:
    """`own` is this rank's rows of several matrices. Each matrix goes whole to one rank, and its rows come back."""
    if ranks.size == 1:
        return orthogonalize(own, dtype)
    count, rows, _ = own.shape
    # Pad, so that every rank sends equally many matrices of equally many rows.
    missing_rows = math.ceil(height / ranks.size) - rows
    missing_matrices = -count % ranks.size
    padded = F.pad(own.to(dtype), (0, 0, 0, missing_rows, 0, missing_matrices))

    by_owner = padded.unflatten(0, (ranks.size, -1))
    whole = ranks.exchange(by_owner).transpose(0, 1).flatten(1, 2)
    whole[:, :height] = orthogonalize(whole[:, :height], dtype)
    by_holder = whole.unflatten(1, (ranks.size, -1)).transpose(0, 1)
    return ranks.exchange(by_holder).flatten(0, 1)[:count, :rows]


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
    iterations_per_gram = [ITERATIONS] if stay_on_gram else [1] * ITERATIONS
    for iterations in iterations_per_gram:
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
