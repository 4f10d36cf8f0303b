"""The LM head's backward over the whole vocabulary: the softmax's gradient, and then a GEMM's two products."""

import torch
from torch import Tensor

from qarl.kernels.protocol import GemmBackward, Kernels, PackedWeight, Scores, WeightBuffers

# How many logits are computed at once.
LOGITS_PER_CHUNK = 1 << 24
# How many are kept for the backward. The rest are computed again there.
LOGITS_KEPT = 1 << 26
# How many rows' logits a GPU computes at once.
TALL_CHUNK_ROWS = 2048


class DenseHeadBackward:
    """A `HeadBackward` that suits any backend."""

    def __init__(self, kernels: Kernels, weight: PackedWeight, temperature: float) -> None:
        self.kernels = kernels
        self.weight = weight
        self.temperature = temperature
        self.rows_per_chunk = max(1, LOGITS_PER_CHUNK // weight.shape[0])
        self._kept_logits: dict[int, Tensor] = {}
        self._products: GemmBackward | None = None

    def keep(self, chunk: int, logits: Tensor, scores: Scores) -> None:
        logits_per_chunk = self.rows_per_chunk * self.weight.shape[0]
        if len(self._kept_logits) < LOGITS_KEPT // logits_per_chunk:
            self._kept_logits[chunk] = logits

    def backward(self, chunk: int, grad: Tensor, hidden: Tensor, tokens: Tensor, buffers: WeightBuffers) -> Tensor:
        gradients = self.kernels.gradients
        grad_logits = gradients.score(grad, self.take_logits(chunk, hidden), self.temperature, tokens)
        grad_logits = gradients.for_products(grad_logits)
        if self._products is None:
            self._products = self.kernels.gemm_backward(self.weight)
        if buffers:
            self._products.add_weight_gradient(grad_logits, hidden, None, buffers)
        return self._products.input_gradient(grad_logits, None)

    def finish(self) -> None:
        self._products = None

    def take_logits(self, chunk: int, hidden: Tensor) -> Tensor:
        """A chunk's logits, which the caller may overwrite."""
        if chunk in self._kept_logits:
            return self._kept_logits.pop(chunk)
        return self.kernels.gemm(hidden, self.weight, dtype=torch.float32)


class TallHeadBackward(DenseHeadBackward):
    """For a GPU. Each chunk moves the whole weight and its gradient through memory, so it needs many rows to pay."""

    def __init__(self, kernels: Kernels, weight: PackedWeight, temperature: float) -> None:
        super().__init__(kernels, weight, temperature)
        self.rows_per_chunk = TALL_CHUNK_ROWS

    def keep(self, chunk: int, logits: Tensor, scores: Scores) -> None:
        # Only a batch of less than one chunk keeps its logits, so there are never more than two chunks in memory.
        if chunk == 0 and len(logits) < self.rows_per_chunk:
            self._kept_logits[chunk] = logits
