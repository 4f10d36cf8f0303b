"""What calibration found: fixed data that is applied on the way from a model's weights to its codes.

The weights themselves stay as the user brought them. calibrate/ is what finds the data.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.kernels.protocol import Kernels
from qarl.model.config import ModelConfig
from qarl.quant.dither import dither, random_offsets
from qarl.quant.formats import QuantizedWeight, Scheme, quantize_with_offsets
from qarl.quant.given_scales import quantize_to_scales

# What a weight can have. A tensor's key is the weight's name and then one of these.
INPUT_FACTORS = ":input_factors"
"""Powers of two that multiply a matrix's columns. The weight before it is divided by them, so no output changes."""
OUTPUT_FACTORS = ":output_factors"
"""Powers of two that multiply a matrix's rows, a bias or a norm's weight."""
SHIFTS = ":shifts"
"""What is added to a norm's weight `w` after its factors, so that it is `1 + w` that they multiply."""
SCALES = ":scales"
"""The scale of each group of a 4-bit matrix."""
OFFSETS = ":offsets"
"""What is added to each weight of a 4-bit matrix before it is rounded."""
GIVEN_SCALES = ":given_scales"
"""The scales that a quantized checkpoint brought. They take the place of all of the above."""
_SHARDED = (SCALES, OFFSETS, GIVEN_SCALES)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Every rank has all factors and shifts, and its own rows of the scales and the offsets."""
    dithers: bool = True
    checksum: str | None = None
    """Of all ranks' tensors. None if there are none."""

    def bf16(self, name: str, own_rows: Tensor, config: ModelConfig, ranks: Ranks = ALONE) -> Tensor:
        """A bf16 copy of this rank's rows of a weight, with its factors applied."""
        if not self.dithers:
            return own_rows.to(torch.bfloat16, copy=True)
        rounded = dither(own_rows, name, _first_place(name, config, ranks))
        self.apply_factors(name, rounded, ranks)
        if name + SHIFTS in self.tensors:
            shifts = self.tensors[name + SHIFTS]
            rounded += shifts[ranks.rows(len(shifts))]
        return rounded

    def quantize(
        self, name: str, own_rows: Tensor, scheme: Scheme, kernels: Kernels, config: ModelConfig, ranks: Ranks = ALONE
    ) -> QuantizedWeight:
        """The codes and scales of this rank's rows of a matrix."""
        if name + GIVEN_SCALES in self.tensors:
            offsets = random_offsets(own_rows, name, _first_place(name, config, ranks)) if self.dithers else 0.5
            return quantize_to_scales(own_rows, self.tensors[name + GIVEN_SCALES], offsets, scheme)
        if not self.dithers:
            return kernels.quantize(own_rows, scheme)
        rounded = self.bf16(name, own_rows, config, ranks)
        if name + OFFSETS not in self.tensors:
            return kernels.quantize(rounded, scheme)
        return quantize_with_offsets(rounded, self.tensors[name + SCALES], self.tensors[name + OFFSETS], scheme)

    def apply_factors(self, name: str, values: Tensor, ranks: Ranks = ALONE) -> None:
        """Multiply this rank's rows of a weight or of a LoRA factor by its factors, in place.

        By the chain rule, the same product turns the gradient of the result into that of the weight.
        """
        for key in _factor_keys(name):
            if key in self.tensors:
                factors = self.tensors[key]
                is_same_for_all_rows = len(factors) == 1
                values.mul_(factors if is_same_for_all_rows else factors[ranks.rows(len(factors))])

    def shared(self, ranks: Ranks, device: torch.device) -> "Calibration":
        """Each rank's part of the first rank's calibration, on `device`."""
        keys, checksum = ranks.on_first(lambda: (list(self.tensors), self.checksum))
        tensors = {}
        for key in keys:
            tensor = ranks.on_first(partial(self.tensors.get, key))
            assert tensor is not None
            if key.endswith(_SHARDED):
                tensor = tensor[ranks.rows(len(tensor))]
            # Copy a shard: as a view, it would keep the whole tensor alive.
            tensors[key] = tensor.to(device, copy=ranks.size > 1)
        return Calibration(tensors, self.dithers, checksum)

    def gathered(self, config: ModelConfig, ranks: Ranks) -> dict[str, Tensor]:
        """The whole tensors on the first rank, and none on the others. All ranks call this together."""
        tensors = {}
        for key, tensor in self.tensors.items():
            if key.endswith(_SHARDED):
                name, _, _ = key.partition(":")
                tensor = ranks.gather_rows(tensor, config.shapes[name][0])
            if ranks.rank == 0:
                tensors[key] = tensor.cpu()
        return tensors


UNCALIBRATED = Calibration(dithers=False)
"""Every weight is rounded to nearest."""


def _first_place(name: str, config: ModelConfig, ranks: Ranks) -> int:
    """Where this rank's rows start in the flattened weight."""
    num_rows, *row_shape = config.shapes[name]
    return ranks.rows(num_rows).start * math.prod(row_shape)


def _factor_keys(name: str) -> list[str]:
    """In `B @ A`, the columns are A's and the rows are B's."""
    if name.endswith(".lora_A.weight"):
        return [name.replace(".lora_A", "") + INPUT_FACTORS]
    if name.endswith(".lora_B.weight"):
        return [name.replace(".lora_B", "") + OUTPUT_FACTORS]
    return [name + INPUT_FACTORS, name + OUTPUT_FACTORS]
