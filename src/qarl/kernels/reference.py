"""The kernels in plain torch: the specification. Slow, and meant for reading and for tiny models.

Torch's own sums, products and elementary functions change their last bits with the batch's shape and the number of
threads. So everything here is built from single `+ - * /`, comparisons and data movement.
"""

from itertools import pairwise

import torch
from torch import Tensor

from qarl.kernels.activations import GELU_CUBIC, GELU_LINEAR, ActivationName
from qarl.kernels.arithmetic import exp, log, sqrt, tree_sum
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cache import INT8_CACHE, codes_and_scales, new_plain_cache
from qarl.kernels.delta_reference import ReferenceDelta
from qarl.kernels.gradients import Gradients
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.lm_head import DenseHeadBackward
from qarl.kernels.products import DequantizedBackward
from qarl.kernels.protocol import GemmBackward, HeadBackward, PackedWeight, Scores
from qarl.kernels.settings import BackwardName
from qarl.quant import formats as quant
from qarl.quant.formats import INT8, QuantizedWeight, Scheme
from qarl.records import PAGE_SIZE

# Products held at once by a float GEMM.
_BLOCK = 1 << 22


class ReferenceKernels:
    name = "reference"
    instruction_set = "torch"
    device = torch.device("cpu")
    backward: BackwardName = "float"
    gradients = Gradients(torch.float32)
    delta = ReferenceDelta()

    def free_memory(self) -> int | None:
        return None

    def recorder(self) -> None:
        return None

    def quantize(self, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
        return quant.quantize(weight, scheme)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return quant.dequantize(weight, dtype)

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        return PackedWeight(weight.codes, weight.scales, weight.scheme, weight.shape)

    def unpack(self, weight: PackedWeight) -> QuantizedWeight:
        return QuantizedWeight(weight.codes, weight.scales, weight.scheme)

    def count_flips(self, old: PackedWeight, new: PackedWeight) -> int:
        return int((self.unpack(old).unscaled() != self.unpack(new).unscaled()).sum())

    def gemm(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        multiplier: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        n, k = weight.shape[-2:]
        # A dense weight is a stack of one expert.
        codes = self.unpack(weight).unscaled().reshape(-1, n, k)
        num_experts = len(codes)
        scales = torch.ones(num_experts, n, 1) if weight.scales is None else weight.scales.reshape(num_experts, n, -1)
        boundaries = [0, len(x)] if offsets is None else offsets.tolist()

        quantized_x = quant.quantize(x, weight.scheme.inputs)
        x_codes = quantized_x.unscaled()
        integer = weight.scheme.activations is INT8
        products = []
        for expert, (start, end) in enumerate(pairwise(boundaries)):
            products.append(_multiply(x_codes[start:end], codes[expert], scales[expert], integer))
        y = torch.cat(products)
        if quantized_x.scales is not None:
            y = y * quantized_x.scales
        if bias is not None:
            y = y + bias
        if residual is not None:
            y = residual + y * multiplier
        return y.to(dtype)

    def gemm_backward(self, weight: PackedWeight) -> GemmBackward:
        return DequantizedBackward(self, weight)

    def head_backward(self, weight: PackedWeight, temperature: float) -> HeadBackward:
        return DenseHeadBackward(self, weight, temperature)

    def new_cache(self, pages: int, heads: AttentionHeads) -> Tensor:
        return new_plain_cache(pages, heads, self.device)

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        positions, slots, segments = batch.layout.unbind(1)
        q, k, v = (part.unflatten(1, (-1, heads.head_dim)) for part in qkv.split(heads.qkv_sizes, dim=1))
        q, k = _rotate(q, rope[positions]), _rotate(k, rope[positions])
        _write_cache(cache, slots, torch.cat([k, v], dim=1), heads)
        results = []
        for query, position, table in zip(q.float(), positions.tolist(), batch.tables[segments], strict=True):
            seen = _read_cache(cache, _seen_slots(position, table, heads.most_keys), heads)
            keys, values = seen.repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=1).chunk(2, dim=1)
            scores = tree_sum(keys * query, -1)
            weights = exp((scores - scores.amax(0)) * heads.scale)[..., None]
            results.append(tree_sum(weights * values, 0) / tree_sum(weights, 0))
        return torch.stack(results).flatten(1).bfloat16()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        mean_square = tree_sum(x * x, -1) / x.shape[-1]
        rms = sqrt(mean_square + eps)
        return (x / rms[:, None] * weight).bfloat16()

    def swiglu(self, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        sigmoid_input = {"silu": gate, "gelu_tanh": gate * (GELU_LINEAR + GELU_CUBIC * (gate * gate))}[activation]
        return (gate / (1 + exp(-sigmoid_input)) * up).bfloat16()

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x.float() / (1 + exp(-gate.float()))).bfloat16()

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
        shares = exp(logits - logits.amax(1, keepdim=True))
        chosen = shares.gather(1, experts)
        return experts, chosen / tree_sum(chosen if renormalize else shares, 1)[:, None]

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
        total = torch.zeros_like(residual)
        for slot in range(places.shape[1]):
            total = total + outputs[places[:, slot]].float() * weights[:, slot, None]
        return residual + total * multiplier

    def score(self, logits: Tensor, temperature: float, tokens: Tensor) -> Scores:
        shifted = (logits - logits.amax(1, keepdim=True)) / temperature
        weights = exp(shifted)
        total = tree_sum(weights, 1)
        entropy = log(total) - tree_sum(weights * shifted.clamp(min=-87), 1) / total
        return Scores(tokens, shifted.gather(1, tokens[:, None])[:, 0] - log(total), entropy)

    def sample(self, logits: Tensor, temperature: float, uniforms: Tensor) -> Scores:
        # Whole numbers add exactly, in any order.
        weights = exp((logits - logits.amax(1, keepdim=True)) / temperature)
        running = (weights.nan_to_num(1.0) * 2.0**40).long().cumsum(1)
        targets = (uniforms * running[:, -1]).long().minimum(running[:, -1] - 1)
        return self.score(logits, temperature, (running <= targets[:, None]).sum(1))


def _seen_slots(position: int, table: Tensor, most_keys: int) -> Tensor:
    """The cache slots of a sequence's last `most_keys` tokens, up to and including `position`."""
    prompt_length, pages = table[0], table[1:]
    # A response starts a new page, which leaves a gap after the prompt.
    gap = -prompt_length % PAGE_SIZE
    positions = torch.arange(max(0, position + 1 - most_keys), position + 1)
    places = torch.where(positions < prompt_length, positions, positions + gap)
    return pages[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE


def _write_cache(cache: Tensor, slots: Tensor, keys_and_values: Tensor, heads: AttentionHeads) -> None:
    if heads.cache_format is not INT8:
        cache[slots] = keys_and_values
        return
    quantized = quant.quantize(keys_and_values, INT8_CACHE)
    assert quantized.scales is not None
    codes, scales = codes_and_scales(cache)
    codes[slots] = quantized.codes
    scales[slots] = quantized.scales


def _read_cache(cache: Tensor, slots: Tensor, heads: AttentionHeads) -> Tensor:
    if heads.cache_format is not INT8:
        return cache[slots].float()
    codes, scales = codes_and_scales(cache)
    return codes[slots].float() * scales[slots].float()


def _multiply(x: Tensor, codes: Tensor, scales: Tensor, integer: bool) -> Tensor:
    """Sum each group along K, scale it, and add the groups in order."""
    total = torch.zeros(len(x), len(codes))
    groups = scales.shape[1]
    for a, w, scale in zip(x.chunk(groups, dim=1), codes.chunk(groups, dim=1), scales.unbind(1), strict=True):
        if integer:  # fp64 holds every partial sum exactly, so the order is free.
            sums = (a.double() @ w.double().T).float()
        else:
            blocks = a.split(max(1, _BLOCK // w.numel()))
            sums = torch.cat([tree_sum(block[:, None] * w, -1) for block in blocks])
        total = total + sums * scale
    return total


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[-1] // 2
    a, b, unturned = x.float().tensor_split([half, 2 * half], dim=-1)
    cos, sin = angles[:, None].tensor_split(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unturned], dim=-1).bfloat16()
