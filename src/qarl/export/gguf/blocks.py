"""Our codes as GGUF's Q8_0 and Q4_0: blocks of 32 codes, each after an fp16 scale."""

from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.model.plan import Plan
from qarl.quant.formats import BF16, FP8, INT4, QuantizedWeight

BLOCK_SIZE = 32
# How far fp16 may move a scale, as a share of its matrix's usual scale. An 8-bit weight then moves by under one step.
_SCALE_TOLERANCE = 2.0**-7


@dataclass(frozen=True)
class Stored:
    """A tensor as the file holds it."""

    type: TensorType
    data: Tensor
    """uint8. The last dimension holds the bytes of a row, and the others are the tensor's own."""


def check_plan(config: ModelConfig, plan: Plan) -> None:
    """Refuse codes that blocks cannot hold as they are."""
    for name, scheme in plan.items():
        if scheme.weights is BF16:
            continue
        num_inputs = config.shapes[f"{name}.weight"][-1]
        if scheme.weights is FP8:
            raise QarlError("GGUF cannot hold fp8 weights. Use --format compressed-tensors, or train in w8a8.")
        if num_inputs % BLOCK_SIZE:
            raise QarlError(
                f"GGUF holds codes in blocks of {BLOCK_SIZE}, and {name} has {num_inputs} inputs. "
                "Use --format compressed-tensors."
            )
        if scheme.group and scheme.group % BLOCK_SIZE:
            raise QarlError(
                f"GGUF has one scale for {BLOCK_SIZE} codes, so it cannot hold groups of {scheme.group}. "
                f"Use --format compressed-tensors, or train with --group-size {BLOCK_SIZE} or a multiple of it."
            )


def as_floats(values: Tensor) -> Stored:
    """`values` are bf16 or fp32."""
    type = TensorType.BF16 if values.dtype is torch.bfloat16 else TensorType.F32
    return Stored(type, values.contiguous().view(torch.uint8))


def as_blocks(weight: QuantizedWeight) -> Stored:
    """Each block takes the scale of the group or row that it lies in."""
    assert weight.scales is not None
    num_blocks = weight.shape[-1] // BLOCK_SIZE
    codes = weight.codes.view(torch.uint8).unflatten(-1, (num_blocks, -1))
    type = TensorType.Q8_0
    if weight.scheme.weights is INT4:
        type = TensorType.Q4_0
        # Both formats add 8 to a code. But our bytes hold neighbours, and GGUF's hold a code of each half of the block.
        in_order = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        first_half, second_half = in_order.chunk(2, dim=-1)
        codes = first_half | (second_half << 4)

    scales = weight.scales.half().repeat_interleave(num_blocks // weight.scales.shape[-1], dim=-1)
    scale_bytes = scales.view(torch.uint8).unflatten(-1, (num_blocks, 2))
    return Stored(type, torch.cat([scale_bytes, codes], dim=-1).flatten(-2))


def fp16_is_enough(scales: Tensor, row_factors: Tensor | float) -> bool:
    """fp16 holds every bf16 number from 2^-17 to 2^16. It rounds smaller ones, which is harmless in an unused row.

    Smoothing has multiplied rows by `row_factors`. A row that it made small is magnified again by the next matrix.
    """
    errors = (scales.half().float() - scales.float()) / row_factors
    # A group of zeros has the scale 1, which says nothing of the matrix.
    sizes = scales.float().where(scales != 1, 0) / row_factors
    return bool(errors.abs().max() <= _SCALE_TOLERANCE * sizes.abs().mean())
