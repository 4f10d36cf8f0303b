"""The LM head's backward, skipping the part of the vocabulary that has no probability. See csrc/head_gradient.cpp."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float32, int32, int64

from qarl.kernels.cpu.memory import empty
from qarl.kernels.cpu.native import address
from qarl.kernels.lm_head import DenseHeadBackward
from qarl.kernels.protocol import Kernels, PackedWeight, Scores, WeightBuffers

# The threshold for an entry, as a share of the probability that the row's other tokens have together.
THRESHOLD = 2**-12
# No row has more entries than fit in that probability, but for rounding.
_CAPACITY = int(1 / THRESHOLD) + 64
# A chunk is flat if its rows keep more than this share of the vocabulary, or of their capacity, on average.
_MOST_OF_VOCABULARY = 1 / 16
_MOST_OF_CAPACITY = 1 / 2
# Enough rows for a GEMM to run at full speed. More would only take memory.
_MOST_ROWS = 128


class _Entries(NamedTuple):
    """What is kept of each row's `one_hot(token) - probabilities`."""

    counts: Tensor
    columns: Tensor
    values: Tensor


class SparseHeadBackward(DenseHeadBackward):
    """Keeps a chunk's entries in place of its logits. A flat chunk takes the dense backward."""

    def __init__(self, kernels: Kernels, native: ModuleType, weight: PackedWeight, temperature: float) -> None:
        super().__init__(kernels, weight, temperature)
        self.rows_per_chunk = min(self.rows_per_chunk, _MOST_ROWS)
        self._native = native
        self._entries: dict[int, _Entries] = {}
        self._weight_rows: Tensor | None = None

    def keep(self, chunk: int, logits: Tensor, scores: Scores) -> None:
        rows, vocab_size = logits.shape
        counts = torch.empty(rows, dtype=int32)
        columns = empty(rows, _CAPACITY, dtype=int32)
        values = empty(rows, _CAPACITY, dtype=float32)
        self._native.thin_softmax_gradient(
            address(logits, float32), rows, vocab_size, self.temperature, address(scores.tokens, int64),
            address(scores.logprobs, float32), THRESHOLD, _CAPACITY,
            counts.data_ptr(), columns.data_ptr(), values.data_ptr(),
        )  # fmt: skip
        most_per_row = min(_MOST_OF_VOCABULARY * vocab_size, _MOST_OF_CAPACITY * _CAPACITY)
        longest = int(counts.max())
        if counts.sum() > rows * most_per_row or longest > _CAPACITY:
            super().keep(chunk, logits, scores)
            return
        self._entries[chunk] = _Entries(counts, columns[:, :longest].contiguous(), values[:, :longest].contiguous())

    def backward(self, chunk: int, grad: Tensor, hidden: Tensor, tokens: Tensor, buffers: WeightBuffers) -> Tensor:
        if chunk not in self._entries:
            return super().backward(chunk, grad, hidden, tokens, buffers)
        kernels = self.kernels
        vocab_size, width = self.weight.shape
        entries = self._entries.pop(chunk)
        scaled_grad = grad / self.temperature
        sparse = (address(scaled_grad, float32), *entries.values.shape, *(part.data_ptr() for part in entries))

        for _, buffer in buffers:
            assert isinstance(buffer, Tensor), "LoRA never adapts the head"
            rounded = kernels.dequantize(kernels.quantize(hidden, self.weight.scheme.inputs), float32)
            self._native.add_sparse_weight_gradient(
                *sparse, address(rounded, float32), width, vocab_size, address(buffer, float32)
            )
        if self._weight_rows is None:
            self._weight_rows = kernels.dequantize(kernels.unpack(self.weight), bfloat16)
        grad_hidden = torch.empty_like(hidden, dtype=float32)
        self._native.sparse_input_gradient(*sparse, address(self._weight_rows, bfloat16), width, grad_hidden.data_ptr())
        return grad_hidden

    def finish(self) -> None:
        super().finish()
        self._weight_rows = None
