"""Number formats, schemes, and the one formula that turns values into codes and scales.

Weights and activations share the formula. A backend may compute it faster, but with the same bits.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# A smaller scale means a row of zeros, which takes the scale 1.
_TINY = 2.0**-100
# An offset counts sixteenths of the step between two codes.
OFFSET_UNIT = 1 / 16


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    bits: int
    storage: torch.dtype
    lowest: float
    highest: float


BF16 = Format("bf16", 16, torch.bfloat16, -torch.inf, torch.inf)
INT8 = Format("int8", 8, torch.int8, -127, 127)
INT4 = Format("int4", 4, torch.uint8, -8, 7)
FP8 = Format("fp8", 8, torch.float8_e4m3fn, -448, 448)


@dataclass(frozen=True)
class Scheme:
    weights: Format
    activations: Format
    divisors: tuple[float, ...] = ()
    """A scale is a group's absmax over a divisor. Of several, each group takes the one with the least error."""
    group: int | None = None
    """How many inputs share a scale. None is the whole row."""

    @property
    def grouped(self) -> bool:
        return self.weights is INT4

    @cached_property
    def inputs(self) -> "Scheme":
        """How a GEMM quantizes its activations: as it would weights, with a scale per token."""
        return Scheme(self.activations, BF16, (self.activations.highest,))


# A larger divisor clips a group's largest weight, and gives the rest a finer grid. Searching gives the lower KL.
SCALE_RULES = {
    "absmax": (7.5,),
    "search": tuple(6.75 + step / 8 for step in range(13)),
}

UNQUANTIZED = Scheme(BF16, BF16)
SCHEMES = {
    "bf16": UNQUANTIZED,
    "w8a8": Scheme(INT8, INT8, (127.0,)),
    "w4a8": Scheme(INT4, INT8, SCALE_RULES["absmax"]),
    "w4a16": Scheme(INT4, BF16, SCALE_RULES["absmax"]),
    "fp8": Scheme(FP8, FP8, (448.0,)),
}
CACHE_FORMATS = {"bf16": BF16, "int8": INT8}


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor
    """[..., outputs, inputs]. Int4 codes have 8 added and lie two to a byte, the earlier in the low bits."""
    scales: Tensor | None
    """bf16 [..., outputs, groups], or None for bf16 codes."""
    scheme: Scheme

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, stored_per_row = self.codes.shape
        codes_per_stored = 2 if self.scheme.weights is INT4 else 1
        return (*rows, stored_per_row * codes_per_stored)

    def unscaled(self) -> Tensor:
        """The codes' own values, in fp32."""
        if self.scheme.weights is INT4:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1)
            return nibbles.flatten(-2).float() - 8
        return self.codes.float()


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Quantize `bf16(weight)`. Scales are rounded to bf16 first, so an exported model is the trained one."""
    if scheme.weights is BF16:
        return QuantizedWeight(weight.bfloat16(), None, scheme)
    group_size = scheme.group or weight.shape[-1]
    groups = weight.bfloat16().float().unflatten(-1, (-1, group_size))
    scales = _best_scales(groups, scheme)
    codes = _round(groups / scales, scheme.weights).flatten(-2)
    if scheme.weights is INT4:
        codes = (codes[..., 0::2] + 8) + (codes[..., 1::2] + 8) * 16
    return QuantizedWeight(codes.to(scheme.weights.storage), scales.squeeze(-1).bfloat16(), scheme)


def quantize_with_offsets(weight: Tensor, scales: Tensor, offsets: Tensor, scheme: Scheme) -> QuantizedWeight:
    """The 4-bit codes `round(weight / scale + offset)` of a bf16 weight, for given bf16 scales and int8 offsets."""
    groups = weight.float().unflatten(-1, (-1, scheme.group))
    groups /= scales.float().view(*groups.shape[:-1], 1)
    in_steps = groups.flatten(-2).add_(offsets, alpha=OFFSET_UNIT)
    codes = in_steps.clamp_(INT4.lowest, INT4.highest).round_().to(torch.int8) + 8
    # Read two bytes as one number, and move the second's code next to the first's.
    pairs = codes.view(torch.int16)
    return QuantizedWeight((pairs | (pairs >> 4)).to(torch.uint8), scales, scheme)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    if weight.scales is None:
        return weight.codes.to(dtype)
    groups = weight.unscaled().unflatten(-1, (weight.scales.shape[-1], -1))
    return (groups * weight.scales.unsqueeze(-1)).flatten(-2).to(dtype)


def concatenate(parts: list[QuantizedWeight]) -> QuantizedWeight:
    """Stack weights along their outputs, so that one GEMM serves them all."""
    if len(parts) == 1:
        return parts[0]
    scales = [part.scales for part in parts if part.scales is not None]
    codes = torch.cat([part.codes for part in parts], dim=-2)
    return QuantizedWeight(codes, torch.cat(scales, dim=-2) if scales else None, parts[0].scheme)


def _round(values: Tensor, format: Format) -> Tensor:
    clamped = values.clamp(format.lowest, format.highest)
    return clamped.to(format.storage).float() if format is FP8 else clamped.round()


def _best_scales(groups: Tensor, scheme: Scheme) -> Tensor:
    absmax = groups.abs().amax(dim=-1, keepdim=True)
    # Dividing by a tensor is a true division on every device. Dividing by a number may multiply by its inverse.
    candidates = (absmax / absmax.new_tensor(scheme.divisors)).bfloat16().float()
    candidates = torch.where(candidates.abs() < _TINY, 1.0, candidates)
    if len(scheme.divisors) == 1:
        return candidates
    # Errors are counted in whole 1024ths of the largest value, so that their sum is exact in any order.
    unit = torch.full_like(absmax, 1024) / absmax.clamp(min=_TINY)
    errors = []
    for scale in candidates.split(1, dim=-1):
        rounded = _round(groups / scale, scheme.weights) * scale
        differences = ((groups - rounded) * unit).int()
        errors.append(differences.square().sum(dim=-1))
    best = torch.stack(errors, dim=-1).argmin(dim=-1, keepdim=True)
    return candidates.gather(-1, best)
