"""A live model as compressed-tensors: the very codes and scales that its kernels hold."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

from torch import Tensor

from qarl.export.compressed import Compressed, select
from qarl.model.config import EMBEDDING
from qarl.model.weights import Weights
from qarl.quant.formats import QuantizedWeight


class LiveExport:
    """It equals `qarl export --format compressed-tensors --plain-experts` of the weights' source."""

    def __init__(self, current: Callable[[], Weights]) -> None:
        """`current` gives the latest version. None is kept here, so that old ones can be freed."""
        self._current = current
        weights = current()
        self.layout = Compressed(weights.config, weights.plan, plain_experts=True)
        self.changes = self.layout.changes

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """As they are now, on the model's device. One GEMM's weight is unpacked at a time."""
        weights = self._current()
        plain = {f"{EMBEDDING}.weight": weights.embedding} | {
            f"{n.name}.weight": n.weight for n in weights.norms.values()
        }
        places: dict[str, tuple[str, slice]] = {}
        for index, linear in weights.linears.items():
            ends = pairwise(accumulate(linear.widths.values(), initial=0))
            for layer, (start, end) in zip(linear.widths, ends, strict=True):
                places[layer] = index, slice(start, end)
                if linear.bias is not None:
                    plain[f"{layer}.bias"] = linear.bias[start:end]

        @functools.lru_cache(maxsize=1)
        def unpacked(index: str) -> QuantizedWeight:
            return weights.kernels.unpack(weights.linears[index].weight)

        def codes(layer: str) -> QuantizedWeight:
            index, rows = places[layer]
            return select(unpacked(index), (..., rows, slice(None)))

        def value(name: str) -> Tensor:
            return plain[name] if name in plain else codes(name.removesuffix(".weight")).codes

        return self.layout.tensors(value, codes)
