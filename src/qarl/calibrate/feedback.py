"""Error feedback, as in GPTQ: rounding a matrix column by column, so that later columns make up for earlier errors.

Everything here has a leading dimension of experts, which is 1 for a dense layer.
"""

import torch
from torch import Tensor

from qarl.quant.formats import INT4, OFFSET_UNIT, QuantizedWeight, dequantize, quantize_with_offsets

# The errors of a block of columns reach all later columns in one product.
_BLOCK = 64
# What is added to the covariance's diagonal, as shares of each entry and of the median entry.
_DAMPING = 0.05
_MEDIAN_DAMPING = 0.01
# No token counts as more than this many times the size of the median one.
_LARGEST_TOKEN = 3
# The scales that are tried, as multiples of the smallest that clips no weight.
_SCALE_MULTIPLES = (0.82, 0.85, 0.88, 0.91, 0.94, 0.97, 1.0, 1.03, 1.06)


def round_with_feedback(
    weight: Tensor, plain: QuantizedWeight, inputs: list[Tensor], held_out: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The scales and offsets for `quantize_with_offsets`. `weight` is bf16 [experts, N, K], and inputs are fp32.

    An expert keeps its `plain` rounding unless feedback lowers its error on its `held_out` inputs.
    """
    assert plain.scales is not None
    num_groups = plain.scales.shape[2]
    group_size = weight.shape[2] // num_groups
    covariance = torch.stack([_damped_covariance(rows) for rows in inputs])
    input_sizes = covariance.diagonal(dim1=1, dim2=2)
    scales = plain.scales.clone()
    is_searched = len(plain.scheme.divisors) > 1
    if is_searched:
        scales = _search_scales(weight, input_sizes, num_groups)

    # Columns are rounded from the last to the first, so those with the largest inputs go at the end.
    order = input_sizes.argsort(dim=1)
    experts = torch.arange(len(weight), device=weight.device)[:, None]
    columns = weight.mT[experts, order].float()
    column_scales = scales.mT[experts, order // group_size].float()
    covariance = covariance[experts[..., None], order[:, :, None], order[:, None, :]]
    column_offsets = _round_columns(columns, column_scales, covariance).to(torch.int8)
    offsets = column_offsets[experts, order.argsort(dim=1)].mT.contiguous()

    errors = dequantize(quantize_with_offsets(weight, scales, offsets, plain.scheme)) - weight
    plain_errors = dequantize(plain) - weight
    for expert, rows in enumerate(held_out):
        is_better = _output_error(rows, errors[expert]) < _output_error(rows, plain_errors[expert])
        if not is_better:
            scales[expert] = plain.scales[expert]
            offsets[expert] = 0
    return scales, offsets


def _search_scales(weight: Tensor, input_sizes: Tensor, num_groups: int) -> Tensor:
    """Each group's scale with the least squared error, in which a weight counts as much as its input is large."""
    groups = weight.float().unflatten(2, (num_groups, -1))
    importance = input_sizes.reshape(len(weight), 1, num_groups, -1)
    for_highest = groups.amax(dim=3, keepdim=True) / (INT4.highest + 0.5)
    for_lowest = groups.amin(dim=3, keepdim=True) / (INT4.lowest - 0.5)
    unclipped = torch.maximum(for_highest, for_lowest)
    unclipped[unclipped == 0] = 1

    candidates = (unclipped * unclipped.new_tensor(_SCALE_MULTIPLES)).bfloat16()
    errors = []
    for scales in candidates.float().split(1, dim=3):
        differences = _values_of(groups / scales, scales).sub_(groups)
        errors.append(differences.square_().mul_(importance).sum(dim=3))
    best = torch.stack(errors, dim=3).argmin(dim=3, keepdim=True)
    return candidates.gather(3, best).squeeze(3)


def _capped(inputs: Tensor) -> Tensor:
    """A text's first token has huge activations, which the next norm scales down. It must count, but not alone."""
    sizes = inputs.norm(dim=1, keepdim=True)
    largest = _LARGEST_TOKEN * sizes.median()
    return inputs * torch.where(sizes > largest, largest / sizes, 1)


def _damped_covariance(inputs: Tensor) -> Tensor:
    inputs = _capped(inputs)
    covariance = inputs.T @ inputs
    diagonal = covariance.diagonal()
    diagonal += _DAMPING * diagonal + _MEDIAN_DAMPING * diagonal.median()
    # An input that was always 0 takes no part.
    diagonal[diagonal == 0] = 1
    return covariance


def _round_columns(columns: Tensor, scales: Tensor, covariance: Tensor) -> Tensor:
    """The offsets of `columns`, which are [experts, K, N]."""
    # With covariance = L D L^T, the best amount to add to column k is the sum of L[j, k] * error[j] over j > k.
    lower, _ = torch.linalg.cholesky_ex(covariance)
    shares = (lower / lower.diagonal(dim1=1, dim2=2)[:, None, :]).mT.contiguous()

    offsets = torch.empty_like(columns)
    errors = torch.empty_like(columns)
    for end in range(columns.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        from_other_blocks = shares[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            from_this_block = shares[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end]
            feedback = from_other_blocks[:, k - start] + from_this_block[:, 0]
            column, scale = columns[:, k], scales[:, k]
            offset = (feedback / scale / OFFSET_UNIT).round().clamp(-127, 127)
            offsets[:, k] = offset
            errors[:, k] = column - _values_of(column / scale + offset * OFFSET_UNIT, scale)
    return offsets


def _values_of(in_steps: Tensor, scales: Tensor) -> Tensor:
    """Round to codes and scale back, in place."""
    return in_steps.clamp_(INT4.lowest, INT4.highest).round_().mul_(scales)


def _output_error(inputs: Tensor, errors: Tensor) -> Tensor:
    return (_capped(inputs) @ errors.T).norm(dim=1).sum()
