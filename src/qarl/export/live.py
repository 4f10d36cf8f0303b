"""A live model as compressed-tensors: the very codes and scales that its kernels hold."""

import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from qarl.export.compressed import Compressed, select
from qarl.model.config import EMBEDDING
from qarl.model.weights import Weights
from qarl.quant.formats import QuantizedWeight


class LiveExport:
    """It equals `qarl export --format compressed-tensors --plain-experts` of the weights' source."""

    def __init__(self, current: Callable[[], Weights]) -> None:
        """`current` gives the latest version. No version is kept here, so that old ones can be freed."""
        self._current = current
        weights = current()
        self.layout = Compressed(weights.config, weights.plan, plain_experts=True)
        self.changes = self.layout.changes

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The latest version's tensors, on the model's device. One GEMM's weight is unpacked at a time."""
        weights = self._current()
        unpacked_already = {f"{EMBEDDING}.weight": weights.embedding, **weights.small_weights}
        gemm_of_matrix = {}
        for gemm, linear in weights.linears.items():
            for matrix, outputs in linear.outputs.items():
                gemm_of_matrix[matrix] = gemm
                if linear.bias is not None:
                    unpacked_already[f"{matrix}.bias"] = linear.bias[outputs]

        @functools.lru_cache(maxsize=1)
        def unpack(gemm: str) -> QuantizedWeight:
            return weights.kernels.unpack(weights.linears[gemm].weight)

        def codes(matrix: str) -> QuantizedWeight:
            gemm = gemm_of_matrix[matrix]
            outputs = weights.linears[gemm].outputs[matrix]
            return select(unpack(gemm), (..., outputs, slice(None)))

        def value(name: str) -> Tensor:
            if name in unpacked_already:
                return unpacked_already[name]
            return codes(name.removesuffix(".weight")).codes

        return self.layout.tensors(value, codes)
