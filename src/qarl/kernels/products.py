"""The two products of a GEMM's backward, in floats: dequantize each side, and let torch multiply.

A backend that has faster ones returns its own from `gemm_backward`.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from qarl.kernels.protocol import Kernels, LoraBuffers, PackedWeight, WeightBuffers


class DequantizedBackward:
    """A `GemmBackward`. The weight is dequantized once, however many chunks of rows follow."""

    def __init__(self, kernels: Kernels, weight: PackedWeight) -> None:
        self._kernels = kernels
        self._input_scheme = weight.scheme.inputs
        self._weight = kernels.dequantize(kernels.unpack(weight), kernels.gradients.dtype)

    def input_gradient(self, grad: Tensor, offsets: Tensor | None) -> Tensor:
        return self.matmul(grad, self._weight, offsets)

    def add_weight_gradient(self, grad: Tensor, x: Tensor, offsets: Tensor | None, buffers: WeightBuffers) -> None:
        quantized_x = self._kernels.quantize(x, self._input_scheme)
        rounded_x = self._kernels.dequantize(quantized_x, self._weight.dtype)
        for outputs, buffer in buffers:
            if isinstance(buffer, LoraBuffers):
                self._add_lora_gradients(buffer, grad[:, outputs], rounded_x, offsets)
            else:
                self.add_product(buffer, grad[:, outputs], rounded_x, offsets)

    def matmul(self, x: Tensor, matrix: Tensor, offsets: Tensor | None) -> Tensor:
        """`x @ matrix`, expert by expert."""
        if offsets is None:
            return x @ matrix
        result = x.new_empty(len(x), matrix.shape[-1])
        for expert, rows in _expert_rows(offsets):
            torch.mm(x[rows], matrix[expert], out=result[rows])
        return result

    def add_product(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        """`total += grad.T @ x`, expert by expert, into fp32."""
        if offsets is not None:
            for expert, rows in _expert_rows(offsets):
                self.add_product(total[expert], grad[rows], x[rows], None)
        elif grad.dtype == total.dtype:
            total.addmm_(grad.T, x)
        else:
            total.add_(grad.T @ x)

    def _add_lora_gradients(self, lora: LoraBuffers, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        """The chain rule through `B @ A`, in an order that never forms the whole weight's gradient."""
        grad_through_b = self.matmul(grad, lora.b.to(grad.dtype), offsets)
        x_through_a = self.matmul(x, lora.a.mT.contiguous().to(x.dtype), offsets)
        self.add_product(lora.a_grad, grad_through_b, x, offsets)
        self.add_product(lora.b_grad, grad, x_through_a, offsets)


def merge_lora(frozen: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The weight that a LoRA layer stands for, in fp32."""
    return (b @ a).add_(frozen)


def _expert_rows(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has any tokens, and their rows."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)
