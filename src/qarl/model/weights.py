"""One version of a model's weights as the kernels take them: quantized, fused and packed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

import torch
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.kernels.autograd import Linear, Norm
from qarl.kernels.protocol import Kernels, PackedWeight
from qarl.model.calibration import UNCALIBRATED, Calibration
from qarl.model.config import EMBEDDING, ModelConfig, block_of, layer_name
from qarl.model.plan import Plan
from qarl.model.specs import GemmSpec
from qarl.quant.formats import BF16, UNQUANTIZED, QuantizedWeight, Scheme, concatenate


class Source(Protocol):
    """Unquantized weights: a model folder, or the masters or adapters of a run."""

    def value(self, name: str) -> Tensor:
        """This rank's rows of a weight."""


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Never changed once made. After an optimizer step, the learner quantizes a new version."""

    config: ModelConfig
    plan: Plan
    kernels: Kernels
    version: int
    embedding: Tensor
    linears: Mapping[str, Linear]
    """Each GEMM, under the name of the first matrix in it."""
    small_weights: Mapping[str, Tensor]
    """The weights of norms and of recurrences, by their full names. They are fp32, with values that bf16 holds."""
    ranks: Ranks

    @classmethod
    def quantize(
        cls,
        config: ModelConfig,
        plan: Plan,
        kernels: Kernels,
        source: Source,
        version: int = 0,
        ranks: Ranks = ALONE,
        calibration: Calibration = UNCALIBRATED,
    ) -> "Weights":
        """Round the source's present values. All ranks call this together, and each gets the whole model.

        Everything is rounded to bf16 first, also what stays unquantized, so an export in bf16 loses nothing.
        """
        rounder = Rounder(config, kernels, source, calibration, ranks)
        embedding = rounder.bf16(f"{EMBEDDING}.weight")
        linears = {}
        for gemm in config.gemms:
            scheme = plan.get(gemm.name, UNQUANTIZED)
            if gemm.name == EMBEDDING:
                head = kernels.pack(kernels.quantize(embedding, scheme))
                linears[gemm.name] = Linear(gemm.outputs, head, bias=None)
            else:
                linears[gemm.name] = rounder.linear(gemm, scheme)
        small_weights = {name: rounder.bf16(name).float() for name in config.small_weights}
        return cls(
            config=config,
            plan=dict(plan),
            kernels=kernels,
            version=version,
            embedding=embedding,
            linears=MappingProxyType(linears),
            small_weights=MappingProxyType(small_weights),
            ranks=ranks,
        )

    @classmethod
    def of_layer(cls, config: ModelConfig, kernels: Kernels, source: Source, index: int) -> "Weights":
        """One layer alone, in bf16, for going through a model without holding all of it."""
        rounder = Rounder(config, kernels, source)
        spec, layer = config.layers[index], layer_name(index)
        gemms = spec.gemms(layer, config.hidden_size)
        small_weights = [name for name in config.small_weights if block_of(name) == layer]
        return cls(
            config=config,
            plan={},
            kernels=kernels,
            version=0,
            embedding=torch.empty(0),
            linears={gemm.name: rounder.linear(gemm, UNQUANTIZED) for gemm in gemms},
            small_weights={name: rounder.bf16(name).float() for name in small_weights},
            ranks=ALONE,
        )

    def norm(self, name: str) -> Norm:
        weight = self.small_weights[f"{name}.weight"]
        offset = self.config.norm_offset
        return Norm(name, weight + offset if offset else weight, self.config.rms_norm_eps)

    def codes(self) -> list[PackedWeight]:
        """This rank's share of the projections: of the quantized ones, if there are any.

        Keep these for `flipped_since`, and the rest of this version can be freed.
        """
        projections = [linear.weight for name, linear in self.linears.items() if name in self.config.projections]
        quantized = [weight for weight in projections if weight.scheme.weights is not BF16]
        compared = quantized or projections
        return compared[self.ranks.share(len(compared))]

    def flipped_since(self, earlier: list[PackedWeight]) -> float:
        """The share of codes, over all ranks, that differ from an earlier version's `codes()`."""
        flips = total = 0
        for old, new in zip(earlier, self.codes(), strict=True):
            total += math.prod(new.shape)
            if old is not new:
                flips += self.kernels.count_flips(old, new)
        return sum(self.ranks.gather(flips)) / sum(self.ranks.gather(total))

    @property
    def nbytes(self) -> int:
        """The size of the embedding, the codes and the scales."""
        total = self.embedding.nbytes
        for linear in self.linears.values():
            total += linear.weight.codes.nbytes
            if linear.weight.scales is not None:
                total += linear.weight.scales.nbytes
        return total


@dataclass(frozen=True)
class Rounder:
    """Gives whole weights that share no memory with the source. Each rank rounds its own rows and gathers the rest."""

    config: ModelConfig
    kernels: Kernels
    source: Source
    calibration: Calibration = UNCALIBRATED
    ranks: Ranks = ALONE

    def bf16(self, name: str) -> Tensor:
        own_rows = self.source.value(name).to(self.kernels.device)
        return self._gather(name, self.calibration.bf16(name, own_rows, self.config, self.ranks))

    def quantized(self, name: str, scheme: Scheme) -> QuantizedWeight:
        if scheme.weights is BF16:
            return QuantizedWeight(self.bf16(name), None, scheme)
        values = self.source.value(name).to(self.kernels.device)
        own_rows = self.calibration.quantize(name, values, scheme, self.kernels, self.config, self.ranks)
        assert own_rows.scales is not None
        return QuantizedWeight(self._gather(name, own_rows.codes), self._gather(name, own_rows.scales), scheme)

    def linear(self, gemm: GemmSpec, scheme: Scheme) -> Linear:
        matrices = [self.quantized(f"{name}.weight", scheme) for name in gemm.shapes]
        bias = None
        if gemm.bias:
            bias = torch.cat([self.bf16(f"{name}.bias") for name in gemm.shapes]).float()
        return Linear(gemm.outputs, self.kernels.pack(concatenate(matrices)), bias)

    def _gather(self, name: str, own_rows: Tensor) -> Tensor:
        return self.ranks.gather_rows(own_rows, self.config.shapes[name][0])
