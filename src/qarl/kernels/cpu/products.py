"""The two products of a GEMM's backward, in integers on the codes. csrc/gemm_gradient.cpp says how."""

from collections.abc import Callable
from types import ModuleType

from torch import Tensor, bfloat16, float32, int32

from qarl.kernels.cpu.memory import empty
from qarl.kernels.cpu.native import FORMATS, address
from qarl.kernels.protocol import Kernels, LoraBuffers, PackedWeight, WeightBuffers
from qarl.quant.formats import UNQUANTIZED, QuantizedWeight

_ALL = slice(None)


class IntegerBackward:
    """A `GemmBackward`. It takes a gradient in bf16 or in fp32."""

    def __init__(self, kernels: Kernels, native: ModuleType, weight: PackedWeight) -> None:
        self._kernels = kernels
        self._native = native
        self._weight = kernels.unpack(weight)

    def input_gradient(self, grad: Tensor, offsets: Tensor | None) -> Tensor:
        return self._matmul(grad, _ALL, self._weight, offsets)

    def add_weight_gradient(self, grad: Tensor, x: Tensor, offsets: Tensor | None, buffers: WeightBuffers) -> None:
        x_codes = self._kernels.quantize(x, self._weight.scheme.inputs)
        for outputs, buffer in buffers:
            if isinstance(buffer, LoraBuffers):
                self._add_lora_gradients(buffer, grad, outputs, x_codes, offsets)
            else:
                _run(self._native.add_weight_gradient, grad, outputs, x_codes, offsets, buffer)

    def _add_lora_gradients(
        self, lora: LoraBuffers, grad: Tensor, outputs: slice, x_codes: QuantizedWeight, offsets: Tensor | None
    ) -> None:
        """The chain rule through `B @ A`, in an order that never forms the whole weight's gradient."""
        rounded_x = self._kernels.dequantize(x_codes, bfloat16)
        grad_through_b = self._matmul(grad, outputs, _as_codes(lora.b), offsets)
        x_through_a = self._matmul(rounded_x, _ALL, _as_codes(lora.a.mT), offsets)
        _run(self._native.add_weight_gradient, grad_through_b, _ALL, x_codes, offsets, lora.a_grad)
        _run(self._native.add_weight_gradient, grad, outputs, _as_codes(x_through_a), offsets, lora.b_grad)

    def _matmul(self, grad: Tensor, outputs: slice, matrix: QuantizedWeight, offsets: Tensor | None) -> Tensor:
        """`grad[:, outputs] @ matrix`, expert by expert."""
        result = empty(len(grad), matrix.shape[-1], dtype=float32).zero_()
        _run(self._native.add_input_gradient, grad, outputs, matrix, offsets, result)
        return result


def _as_codes(matrix: Tensor) -> QuantizedWeight:
    return QuantizedWeight(matrix.bfloat16().contiguous(), None, UNQUANTIZED)


def _run(
    kernel: Callable[..., None],
    grad: Tensor,
    outputs: slice,
    right: QuantizedWeight,
    offsets: Tensor | None,
    total: Tensor,
) -> None:
    """Both kernels add the product of `grad[:, outputs]`, or of its transpose, and `right` to `total`."""
    m, stride = grad.shape
    first, end, _ = outputs.indices(stride)
    k = right.shape[-1]
    is_fp32 = grad.dtype is float32
    experts = 1 if offsets is None else len(offsets) - 1
    format = right.scheme.weights
    kernel(
        address(grad, float32 if is_fp32 else bfloat16), is_fp32, stride, first, m, address(offsets, int32),
        experts, end - first, k, address(right.codes, format.storage), address(right.scales, bfloat16),
        FORMATS[format], right.scheme.group or k, address(total, float32),
    )  # fmt: skip
