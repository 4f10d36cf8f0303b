"""The `Kernels` protocol on Triton. Weights keep their canonical layout, but for 4-bit ones."""

import torch
from torch import Tensor

from qarl.kernels.cache import new_plain_cache
from qarl.kernels.cuda import attention, gemm, logits, nibbles, rowwise
from qarl.kernels.cuda.delta_backend import TritonDelta
from qarl.kernels.cuda.gradients import TritonGradients
from qarl.kernels.cuda.graphs import GraphRecorder
from qarl.kernels.cuda.products import GroupedBackward
from qarl.kernels.cuda.quantize import dequantize, quantize
from qarl.kernels.gradients import Gradients
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.lm_head import DenseHeadBackward, TallHeadBackward
from qarl.kernels.products import DequantizedBackward
from qarl.kernels.protocol import GemmBackward, HeadBackward, PackedWeight, Recorder
from qarl.kernels.settings import BackwardName
from qarl.quant.formats import BF16, INT4, QuantizedWeight


class TritonKernels:
    name = "triton"

    def __init__(self, device: torch.device, backward: BackwardName = "auto") -> None:
        """On the CPU, the kernels run under Triton's interpreter."""
        self.device = device
        self.backward = backward
        self._on_gpu = device.type == "cuda"
        self.instruction_set = "interpreter"
        if self._on_gpu:
            self.instruction_set = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.gradients = TritonGradients(torch.bfloat16) if backward == "auto" else Gradients(torch.bfloat16)
        self.delta = TritonDelta(device)

    def free_memory(self) -> int | None:
        if not self._on_gpu:
            return None
        # Release the blocks that torch has kept from the last update: the cache could not reuse them.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def recorder(self) -> Recorder | None:
        return GraphRecorder() if self._on_gpu else None

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        if weight.scheme.weights is INT4:
            return nibbles.pack(weight)
        return PackedWeight(weight.codes, weight.scales, weight.scheme, weight.shape)

    def unpack(self, weight: PackedWeight) -> QuantizedWeight:
        if weight.scheme.weights is INT4:
            return nibbles.unpack(weight)
        return QuantizedWeight(weight.codes, weight.scales, weight.scheme)

    def count_flips(self, old: PackedWeight, new: PackedWeight) -> int:
        bits = torch.int16 if new.scheme.weights is BF16 else torch.uint8
        changed = old.codes.view(bits) ^ new.codes.view(bits)
        if new.scheme.weights is INT4:
            return int((changed & 15).count_nonzero() + (changed >> 4).count_nonzero())
        return int(changed.count_nonzero())

    def gemm_backward(self, weight: PackedWeight) -> GemmBackward:
        if self.backward == "auto":
            return GroupedBackward(self, weight)
        return DequantizedBackward(self, weight)

    def head_backward(self, weight: PackedWeight, temperature: float) -> HeadBackward:
        if self.backward == "auto":
            return TallHeadBackward(self, weight, temperature)
        return DenseHeadBackward(self, weight, temperature)

    def new_cache(self, pages: int, heads: AttentionHeads) -> Tensor:
        return new_plain_cache(pages, heads, self.device)

    quantize = staticmethod(quantize)
    dequantize = staticmethod(dequantize)
    gemm = staticmethod(gemm.gemm)
    attention = staticmethod(attention.attention)
    rms_norm = staticmethod(rowwise.rms_norm)
    swiglu = staticmethod(rowwise.swiglu)
    sigmoid_gate = staticmethod(rowwise.sigmoid_gate)
    route = staticmethod(rowwise.route)
    combine = staticmethod(rowwise.combine)
    score = staticmethod(logits.score)
    sample = staticmethod(logits.sample)
