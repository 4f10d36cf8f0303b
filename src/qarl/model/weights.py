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
from qarl.model.config import EMBEDDING, ModelConfig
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
    norms: Mapping[str, Norm]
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
    ) -> "Weights":
        """Round the source's present values. All ranks call this together, and each gets the whole model.

        Everything is rounded to bf16 first, also what stays unquantized, so an export in bf16 loses nothing.
        """
        reader = _Reader(config, kernels, source, ranks)
        embedding = reader.bf16(f"{EMBEDDING}.weight")
        linears = {}
        for gemm in config.gemms:
            scheme = plan.get(gemm.name, UNQUANTIZED)
            if gemm.name == EMBEDDING:
                quantized = kernels.quantize(embedding, scheme)
            else:
                quantized = concatenate([reader.quantized(f"{name}.weight", scheme) for name in gemm.shapes])
            linears[gemm.name] = Linear(gemm.outputs, kernels.pack(quantized), reader.bias(gemm))
        norms = {}
        for name in config.norms:
            norms[name] = Norm(name, reader.bf16(f"{name}.weight").float(), config.rms_norm_eps)
        return cls(
            config=config,
            plan=dict(plan),
            kernels=kernels,
            version=version,
            embedding=embedding,
            linears=MappingProxyType(linears),
            norms=MappingProxyType(norms),
            ranks=ranks,
        )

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
class _Reader:
    """Gives whole weights that share no memory with the source. Each rank rounds its own rows and gathers the rest."""

    config: ModelConfig
    kernels: Kernels
    source: Source
    ranks: Ranks

    def bf16(self, name: str) -> Tensor:
        own_rows = self.source.value(name).to(self.kernels.device, torch.bfloat16, copy=True)
        return self._gather(name, own_rows)

    def quantized(self, name: str, scheme: Scheme) -> QuantizedWeight:
        if scheme.weights is BF16:
            return QuantizedWeight(self.bf16(name), None, scheme)
        own_rows = self.kernels.quantize(self.source.value(name).to(self.kernels.device), scheme)
        assert own_rows.scales is not None
        return QuantizedWeight(self._gather(name, own_rows.codes), self._gather(name, own_rows.scales), scheme)

    def bias(self, gemm: GemmSpec) -> Tensor | None:
        if not gemm.bias:
            return None
        return torch.cat([self.bf16(f"{name}.bias") for name in gemm.shapes]).float()

    def _gather(self, name: str, own_rows: Tensor) -> Tensor:
        return self.ranks.gather_rows(own_rows, self.config.shapes[name][0])
