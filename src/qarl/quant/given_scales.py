"""Rounding to scales that a quantized checkpoint brought."""

import torch
from torch import Tensor

from qarl.quant.formats import FP8, INT4, INT8, QuantizedWeight, Scheme

_EXPONENT_BITS = 0x7F800000
_FP8_SMALLEST_NORMAL = 2.0**-6
_FP8_STEPS_PER_OCTAVE = 8


def quantize_to_scales(weight: Tensor, scales: Tensor, offsets: Tensor | float, scheme: Scheme) -> QuantizedWeight:
    """The codes `floor(weight / scale + offset)`, for offsets from 0 up to 1. `code * scale` keeps its code.

    An offset of 0.5 rounds to nearest. Random ones spread the weights over their codes' cells, so that of those that
    have moved a hundredth of a step, one in a hundred takes the whole step.
    """
    format = scheme.weights
    groups = weight.float().unflatten(-1, (scales.shape[-1], -1))
    divisors = scales.float().where(scales != 0, torch.inf)
    unrounded = (groups / divisors.unsqueeze(-1)).flatten(-2)
    step = _fp8_steps(unrounded) if format is FP8 else 1
    codes = unrounded.div_(step).add_(offsets).floor_().mul_(step)
    # Our own rounding never gives -128, but other libraries' does.
    codes.clamp_(-128 if format is INT8 else format.lowest, format.highest)
    if format is INT4:
        codes = (codes[..., 0::2] + 8) + (codes[..., 1::2] + 8) * 16
    return QuantizedWeight(codes.to(format.storage), scales, scheme)


def _fp8_steps(values: Tensor) -> Tensor:
    """The distance between the two fp8 numbers around each value."""
    power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power_of_two.clamp(min=_FP8_SMALLEST_NORMAL) / _FP8_STEPS_PER_OCTAVE
