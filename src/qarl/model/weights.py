"""A model's weights as the kernels take them: quantized, fused and packed."""

import math
from typing import Protocol

import torch
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.kernels.autograd import Linear, Norm, Sink
from qarl.kernels.protocol import Kernels, PackedWeight
from qarl.model.config import EMBEDDING, ModelConfig
from qarl.model.plan import Plan
from qarl.quant.formats import BF16, UNQUANTIZED, QuantizedWeight, Scheme, concatenate


class Source(Protocol):
    def value(self, name: str) -> Tensor: ...


class Weights:
    """Makes a model's layers from a source, and makes them again in place when the source has changed.

    Everything comes from `bf16(value)`, also what stays unquantized, so an export in bf16 loses nothing.
    Each rank rounds its own rows, and gathers the others' as codes and scales.
    """

    def __init__(
        self, config: ModelConfig, plan: Plan, kernels: Kernels, source: Source, sink: Sink | None, ranks: Ranks
    ) -> None:
        self.config, self.plan, self.kernels, self.source, self.sink = config, plan, kernels, source, sink
        self.ranks = ranks
        self.embedding = self._bf16(f"{EMBEDDING}.weight").clone()
        self.linears: list[Linear] = []
        self.norms: list[Norm] = []

    def linear(self, *names: str) -> Linear:
        widths = {name: self.config.shapes[f"{name}.weight"][-2] for name in names}
        self.linears.append(Linear(widths, self.kernels.pack(self._quantize(names)), self._bias(names), self.sink))
        return self.linears[-1]

    def norm(self, name: str) -> Norm:
        self.norms.append(Norm(name, self._vector(f"{name}.weight"), self.config.eps, self.sink))
        return self.norms[-1]

    def refresh(self) -> None:
        self.embedding.copy_(self._bf16(f"{EMBEDDING}.weight"))
        for norm in self.norms:
            norm.weight = self._vector(f"{norm.name}.weight")
        for layer in self.linears:
            names = tuple(layer.widths)
            layer.weight, layer.bias = self.kernels.pack(self._quantize(names)), self._bias(names)

    def codes(self) -> list[PackedWeight]:
        """This rank's share of the projections: of the quantized ones, if there are any. `refresh` leaves these be."""
        packed = [layer.weight for layer in self.linears if layer.widths.keys() <= self.config.projections.keys()]
        packed = [weight for weight in packed if weight.scheme.weights is not BF16] or packed
        return packed[self.ranks.share(len(packed))]

    def flipped_since(self, earlier: list[PackedWeight]) -> float:
        """The share of all ranks' `codes` that differ from an earlier result of it."""
        pairs = list(zip(earlier, self.codes(), strict=True))
        flips = sum(self.kernels.count_flips(old, new) for old, new in pairs if old is not new)
        count = sum(math.prod(weight.shape) for weight in earlier)
        return sum(self.ranks.gather(flips)) / sum(self.ranks.gather(count))

    @property
    def nbytes(self) -> int:
        packed = [part for layer in self.linears for part in (layer.weight.codes, layer.weight.scales)]
        return self.embedding.nbytes + sum(part.nbytes for part in packed if part is not None)

    def _quantize(self, names: tuple[str, ...]) -> QuantizedWeight:
        scheme = self.plan.get(names[0], UNQUANTIZED)
        if names == (EMBEDDING,):
            return self.kernels.quantize(self.embedding, scheme)
        return concatenate([self._gathered_codes(f"{name}.weight", scheme) for name in names])

    def _gathered_codes(self, name: str, scheme: Scheme) -> QuantizedWeight:
        own = self.kernels.quantize(self._value(name), scheme)
        scales = None if own.scales is None else self._gathered(name, own.scales)
        return QuantizedWeight(self._gathered(name, own.codes), scales, scheme)

    def _bias(self, names: tuple[str, ...]) -> Tensor | None:
        return torch.cat([self._vector(f"{name}.bias") for name in names]) if self.config.has_bias(names[0]) else None

    def _vector(self, name: str) -> Tensor:
        return self._bf16(name).float()

    def _bf16(self, name: str) -> Tensor:
        return self._gathered(name, self._value(name).bfloat16())

    def _gathered(self, name: str, own: Tensor) -> Tensor:
        return self.ranks.gather_rows(own, self.config.shapes[name][0])

    def _value(self, name: str) -> Tensor:
        return self.source.value(name).to(self.kernels.device)
