"""The native CPU backend: allocates each result and hands the buffers to csrc/.

As there, a GEMM has `m` tokens, `n` outputs and `k` inputs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32, int32, int64

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cpu import native
from qarl.kernels.cpu.delta import CpuDelta
from qarl.kernels.cpu.gradients import CpuGradients
from qarl.kernels.cpu.lm_head import SparseHeadBackward
from qarl.kernels.cpu.memory import empty
from qarl.kernels.cpu.native import ACTIVATIONS, FORMATS, address
from qarl.kernels.cpu.products import IntegerBackward
from qarl.kernels.cpu.recorder import CpuRecorder
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.lm_head import DenseHeadBackward
from qarl.kernels.products import DequantizedBackward
from qarl.kernels.protocol import GemmBackward, HeadBackward, PackedWeight, Recorder, Scores
from qarl.kernels.settings import BackwardName
from qarl.quant.formats import BF16, INT4, QuantizedWeight, Scheme


class CpuKernels:
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, instruction_set: str | None = None, backward: BackwardName = "auto") -> None:
        self.backward = backward
        self.instruction_set = instruction_set or native.chosen_instruction_set()
        self._native = native.load(self.instruction_set)
        self._panel = self._native.panel_width()
        has_bf16_products = self.instruction_set == "avx512"
        self.gradients = CpuGradients(self._native, bfloat16 if has_bf16_products else float32, backward)
        self.delta = CpuDelta(self._native)

    def free_memory(self) -> int | None:
        return None

    def recorder(self) -> Recorder | None:
        return CpuRecorder(self._native)

    def quantize(self, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
        if scheme.weights is BF16:
            return QuantizedWeight(weight.bfloat16(), None, scheme)
        weight = (weight if weight.dtype is bfloat16 else weight.float()).contiguous()
        *rows, k = weight.shape
        group = scheme.group or k
        divisors = torch.tensor(scheme.divisors, dtype=float32)
        codes = empty(*rows, k * scheme.weights.bits // 8, dtype=scheme.weights.storage)
        scales = torch.empty(*rows, k // group, dtype=bfloat16)
        self._native.quantize(
            weight.data_ptr(), weight.dtype is float32, math.prod(rows), k, FORMATS[scheme.weights], group,
            divisors.data_ptr(), len(divisors), codes.data_ptr(), scales.data_ptr(),
        )  # fmt: skip
        return QuantizedWeight(codes, scales, scheme)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if weight.scales is None:
            return weight.codes.to(dtype)
        format = weight.scheme.weights
        *rows, k = weight.shape
        out = empty(*weight.shape, dtype=dtype)
        self._native.dequantize(
            address(weight.codes, format.storage), address(weight.scales, bfloat16), math.prod(rows), k,
            FORMATS[format], weight.scheme.group or k, out.data_ptr(), dtype is float32,
        )  # fmt: skip
        return out

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        """Interleave panels of neighbouring outputs, 32 bits at a time, so that a vector's lanes are outputs."""
        format = weight.scheme.weights
        *stack, n, k = weight.shape
        experts = math.prod(stack)
        panels = math.ceil(n / self._panel)
        words = math.ceil(k * format.bits / 32)
        codes = empty(experts, panels, words, self._panel, dtype=int32)
        self._native.pack(address(weight.codes, format.storage), experts, n, k, FORMATS[format], codes.data_ptr())
        scales = weight.scales
        if scales is not None:
            padded = F.pad(scales, (0, 0, 0, -n % self._panel))
            scales = padded.view(experts, panels, self._panel, -1).mT.contiguous()
        return PackedWeight(codes, scales, weight.scheme, weight.shape)

    def unpack(self, weight: PackedWeight) -> QuantizedWeight:
        format = weight.scheme.weights
        *stack, n, k = weight.shape
        codes = empty(*stack, n, k // 2 if format is INT4 else k, dtype=format.storage)
        self._native.unpack(weight.codes.data_ptr(), math.prod(stack), n, k, FORMATS[format], codes.data_ptr())
        scales = weight.scales
        if scales is not None:
            padded = scales.mT.reshape(*stack, -1, scales.shape[2])
            scales = padded[..., :n, :].contiguous()
        return QuantizedWeight(codes, scales, weight.scheme)

    def count_flips(self, old: PackedWeight, new: PackedWeight) -> int:
        format = FORMATS[new.scheme.weights]
        return self._native.count_flips(old.codes.data_ptr(), new.codes.data_ptr(), new.codes.numel(), format)

    def gemm(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        multiplier: float = 1.0,
        dtype: torch.dtype = bfloat16,
    ) -> Tensor:
        m, k = x.shape
        n = weight.shape[-2]
        scheme = weight.scheme
        if k != weight.shape[-1]:
            raise TypeError(f"rows of {k} values cannot meet a weight of shape {weight.shape}")
        out = empty(m, n, dtype=dtype)
        self._native.gemm(
            address(x, bfloat16), m, address(offsets, int32), weight.codes.data_ptr(),
            address(weight.scales, bfloat16), 1 if offsets is None else weight.shape[0], n, k,
            FORMATS[scheme.weights], scheme.group or k, FORMATS[scheme.activations], address(bias, float32),
            address(residual, float32), multiplier, out.data_ptr(), dtype is float32,
        )  # fmt: skip
        return out

    def gemm_backward(self, weight: PackedWeight) -> GemmBackward:
        if self.gradients.in_integers:
            return IntegerBackward(self, self._native, weight)
        return DequantizedBackward(self, weight)

    def head_backward(self, weight: PackedWeight, temperature: float) -> HeadBackward:
        if self.backward == "auto":
            return SparseHeadBackward(self, self._native, weight, temperature)
        return DenseHeadBackward(self, weight, temperature)

    def new_cache(self, pages: int, heads: AttentionHeads) -> Tensor:
        page_words = self._native.page_words(heads.head_dim, FORMATS[heads.cache_format])
        return torch.empty(pages, heads.num_kv_heads, 2 * page_words, dtype=bfloat16)

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        if rope.shape[1] != heads.rotated_size:
            raise TypeError(f"a RoPE table of shape {tuple(rope.shape)} cannot turn {heads.rotated_size} channels")
        tokens = qkv.shape[0]
        out = empty(tokens, heads.num_heads * heads.head_dim, dtype=bfloat16)
        self._native.attention(
            address(qkv, bfloat16), tokens, heads.num_heads, heads.num_kv_heads, heads.head_dim,
            address(rope, float32), heads.rotated_size, heads.scale, heads.most_keys,
            batch.layout.data_ptr(), batch.tables.data_ptr(), batch.tables.shape[1],
            FORMATS[heads.cache_format], cache.data_ptr(), out.data_ptr(),
        )  # fmt: skip
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out = empty(rows, width, dtype=bfloat16)
        self._native.rms_norm(address(x, float32), address(weight, float32), rows, width, eps, out.data_ptr())
        return out

    def swiglu(self, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        rows = gate_up.shape[0]
        size = gate_up.shape[1] // 2
        out = empty(rows, size, dtype=bfloat16)
        self._native.swiglu(address(gate_up, bfloat16), rows, size, ACTIVATIONS[activation], out.data_ptr())
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        rows, width = x.shape
        if gate.shape not in (x.shape, (rows, 1)):
            raise TypeError(f"a gate of shape {tuple(gate.shape)} cannot meet values of shape {tuple(x.shape)}")
        out = empty(rows, width, dtype=bfloat16)
        self._native.sigmoid_gate(
            address(x, bfloat16), address(gate, bfloat16), rows, width, gate.shape[1], out.data_ptr()
        )
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        experts = torch.empty(rows, top_k, dtype=int64)
        weights = torch.empty(rows, top_k, dtype=float32)
        self._native.route(
            address(logits, float32), rows, count, top_k, renormalize, experts.data_ptr(), weights.data_ptr()
        )
        return experts, weights

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
        out = empty(*residual.shape, dtype=float32)
        self._native.combine(
            address(outputs, bfloat16), address(places, int64), address(weights, float32), address(residual, float32),
            *places.shape, residual.shape[1], multiplier, out.data_ptr(),
        )  # fmt: skip
        return out

    def score(self, logits: Tensor, temperature: float, tokens: Tensor) -> Scores:
        return self._score(logits, temperature, None, tokens)

    def sample(self, logits: Tensor, temperature: float, uniforms: Tensor) -> Scores:
        return self._score(logits, temperature, uniforms, torch.empty(len(logits), dtype=int64))

    def _score(self, logits: Tensor, temperature: float, uniforms: Tensor | None, tokens: Tensor) -> Scores:
        """With `uniforms`, the kernel first draws into `tokens`."""
        logprobs = torch.empty(len(logits), dtype=float32)
        entropy = torch.empty(len(logits), dtype=float32)
        self._native.score(
            address(logits, float32), *logits.shape, temperature, address(uniforms, torch.float64),
            address(tokens, int64), logprobs.data_ptr(), entropy.data_ptr(),
        )  # fmt: skip
        return Scores(tokens, logprobs, entropy)
