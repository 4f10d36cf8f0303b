"""The parts of the backward that torch's CPU operators would take several passes over."""

import sys
from types import ModuleType

import torch
from torch import Tensor, bfloat16, float32

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cpu.memory import empty
from qarl.kernels.cpu.native import ACTIVATIONS, FORMATS, address
from qarl.kernels.gradients import Gradients
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.settings import BackwardName

_ROWS_PER_BLOCK = 64


class CpuGradients(Gradients):
    def __init__(self, native: ModuleType, dtype: torch.dtype, backward: BackwardName) -> None:
        super().__init__(dtype)
        self._native = native
        # Threads share out segments and key heads, so one long response would leave some of them idle.
        self._queries_per_segment = 256 if backward == "auto" else sys.maxsize
        self.saves_memory = backward == "auto"
        # With AMX, torch's bf16 products are faster than any in vector registers.
        has_amx = dtype is bfloat16 and torch.cpu._is_amx_tile_supported()
        self.in_integers = backward == "auto" and bool(native.has_pair_dot()) and not has_amx
        """Whether a GEMM's backward multiplies by the codes, and not by dequantized weights."""

    def for_products(self, grad: Tensor) -> Tensor:
        return grad if self.in_integers else super().for_products(grad)

    def rms_norm(self, grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        rows, width = x.shape
        grad_x = empty(rows, width, dtype=float32)
        # Each block of rows sums into a row of its own, so the result does not depend on the threads.
        partial = x.new_empty(rows // _ROWS_PER_BLOCK + 1, width)
        self._native.rms_norm_gradient(
            address(grad, bfloat16), address(x, float32), address(weight, float32), rows, width, eps,
            grad_x.data_ptr(), len(partial), partial.data_ptr(),
        )  # fmt: skip
        return grad_x, partial.sum(0)

    def swiglu(self, grad: Tensor, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        out = empty(*gate_up.shape, dtype=bfloat16)
        self._native.swiglu_gradient(
            address(grad, bfloat16), address(gate_up, bfloat16), *grad.shape, ACTIVATIONS[activation], out.data_ptr()
        )
        return out

    def sigmoid_gate(self, grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
        grad_x = empty(*x.shape, dtype=bfloat16)
        grad_gate = empty(*gate.shape, dtype=bfloat16)
        self._native.sigmoid_gate_gradient(
            address(grad, bfloat16), address(x, bfloat16), address(gate, bfloat16), *x.shape, gate.shape[1],
            grad_x.data_ptr(), grad_gate.data_ptr(),
        )  # fmt: skip
        return grad_x, grad_gate

    def attention(
        self, grad: Tensor, qkv: Tensor, attended: Tensor, rope: Tensor, batch: TokenBatch, heads: AttentionHeads
    ) -> Tensor:
        # csrc/kernels.h describes a segment.
        spans = []
        end = 0
        for lengths in batch.groups:
            prompt = end
            for index, length in enumerate(lengths):
                prompt_length = lengths[0] if index else 0
                for start in range(0, max(length, 1), self._queries_per_segment):
                    stop = min(start + self._queries_per_segment, length)
                    spans.append((end, stop, prompt, prompt_length, start))
                end += length
        segments = torch.tensor(spans, dtype=torch.int32)
        out = empty(*qkv.shape, dtype=bfloat16)
        self._native.attention_gradient(
            address(grad, bfloat16), address(qkv, bfloat16), heads.num_heads, heads.num_kv_heads, heads.head_dim,
            address(rope, float32), heads.rotated_size, heads.scale, heads.most_keys, FORMATS[heads.cache_format],
            segments.data_ptr(), len(spans), out.data_ptr(),
        )  # fmt: skip
        return out
