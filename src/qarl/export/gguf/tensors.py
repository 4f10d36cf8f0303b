"""Our weights under llama.cpp's names, with their rows and heads in its order."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qarl.export.gguf.architectures import Architecture
from qarl.export.gguf.blocks import Stored, as_blocks, as_floats, fp16_is_enough
from qarl.kernels.delta import DeltaHeads
from qarl.kernels.heads import AttentionHeads
from qarl.model.calibration import OUTPUT_FACTORS
from qarl.model.config import EMBEDDING, FINAL_NORM, layer_name
from qarl.model.plan import Plan
from qarl.model.specs import DeltaNetSpec, LayerSpec
from qarl.model.weights import Rounder
from qarl.quant.formats import BF16, QuantizedWeight, concatenate, dequantize

logger = logging.getLogger(__name__)

# Within a layer. Matrices that get the same name are stacked.
_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
_FUSED = {"attn_q": "attn_qkv", "attn_k": "attn_qkv", "attn_v": "attn_qkv", "ffn_gate": "ffn_up"}
_BARE_WEIGHTS = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}


@dataclass
class Tensors:
    """Reads and converts one tensor at a time."""

    rounder: Rounder
    plan: Plan
    architecture: Architecture
    _num_rounded_scales: int = 0
    _as_floats: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, Stored]]:
        config = self.rounder.config
        yield "token_embd.weight", as_floats(self.rounder.bf16(f"{EMBEDDING}.weight").cpu())
        for index, spec in enumerate(config.layers):
            for name, ours in self._names(spec, layer_name(index)).items():
                is_matrix = ours[0].removesuffix(".weight") in config.projections
                stored = self._matrix(ours) if is_matrix else self._small_weight(ours[0])
                yield f"blk.{index}.{name}", replace(stored, data=self._reordered(name, stored.data, spec))
        yield "output_norm.weight", self._small_weight(f"{FINAL_NORM}.weight")
        # llama.cpp takes the embedding for a missing head, except in OLMo 2.
        head_is_embedding = config.tie_word_embeddings and self.plan[config.head].weights is BF16
        if not head_is_embedding or self.architecture.name == "olmo2":
            yield "output.weight", self._matrix([f"{config.head}.weight"])
        self._report_scales()

    def _names(self, spec: LayerSpec, layer: str) -> dict[str, list[str]]:
        """Each of llama.cpp's tensors in a layer, and the weights of ours that it holds."""
        norms = {
            spec.norm_before_mixer: "attn_norm",
            spec.norm_after_mixer: "post_attention_norm",
            spec.norm_before_mlp: self.architecture.norm_before_mlp,
            spec.norm_after_mlp: "post_ffw_norm",
        }
        names = defaultdict(list)
        for ours in self.rounder.config.shapes:
            within_layer = ours.removeprefix(f"{layer}.")
            if within_layer in _BARE_WEIGHTS:
                names[_BARE_WEIGHTS[within_layer]].append(ours)
            elif within_layer != ours:
                module, _, suffix = within_layer.rpartition(".")
                theirs = norms.get(module) or _MODULES[module]
                if self.architecture.fuses_gemms:
                    theirs = _FUSED.get(theirs, theirs)
                names[f"{theirs}.{suffix}"].append(ours)
        return names

    def _matrix(self, names: list[str]) -> Stored:
        scheme = self.plan[names[0].removesuffix(".weight")]
        parts = {name: _on_cpu(self.rounder.quantized(name, scheme)) for name in names}
        weight = concatenate(list(parts.values()))
        if weight.scales is None:
            return as_floats(weight.codes)
        if not all(self._has_fp16_scales(name, part) for name, part in parts.items()):
            self._as_floats += names
            return as_floats(dequantize(weight))
        self._num_rounded_scales += int((weight.scales.half().float() != weight.scales).sum())
        return as_blocks(weight)

    def _has_fp16_scales(self, name: str, weight: QuantizedWeight) -> bool:
        assert weight.scales is not None
        factors = self.rounder.calibration.tensors.get(name + OUTPUT_FACTORS)
        return fp16_is_enough(weight.scales, 1.0 if factors is None else factors.cpu())

    def _small_weight(self, name: str) -> Stored:
        """Norms, biases, routers and DeltaNet's own weights, which llama.cpp takes in fp32."""
        config = self.rounder.config
        values = self.rounder.bf16(name).cpu().float()
        if name.removesuffix(".weight") in config.norms:
            values = values + config.norm_offset
        elif name.endswith(".A_log"):
            values = -values.exp()
        elif name.endswith((".conv1d.weight", ".shared_expert_gate.weight")):
            values = values.squeeze(-2)
        return as_floats(values)

    def _reordered(self, name: str, data: Tensor, spec: LayerSpec) -> Tensor:
        """Only whole rows, whole numbers and whole blocks move, so it is enough to move their bytes."""
        module = name.partition(".")[0]
        if isinstance(spec.mixer, DeltaNetSpec):
            return _with_value_heads_in_turn(module, data, spec.mixer.heads)
        if self.architecture.rotates_neighbours and module in ("attn_q", "attn_k"):
            return _with_pairs_adjacent(module, data, spec.mixer.heads)
        return data

    def _report_scales(self) -> None:
        if self._num_rounded_scales:
            logger.info("fp16 rounds %d very small scales. Their codes are kept.", self._num_rounded_scales)
        if self._as_floats:
            logger.warning(
                "GGUF's fp16 cannot hold the scales of %s and %d other matrices. They are written as code × scale in "
                "fp32, which is exact but larger.",
                self._as_floats[0],
                len(self._as_floats) - 1,
            )


def _on_cpu(weight: QuantizedWeight) -> QuantizedWeight:
    return QuantizedWeight(weight.codes.cpu(), None if weight.scales is None else weight.scales.cpu(), weight.scheme)


def _with_pairs_adjacent(module: str, data: Tensor, heads: AttentionHeads) -> Tensor:
    """Interleave the halves of each head. Queries and keys move alike, so their products stay the same."""
    num_heads = heads.num_heads if module == "attn_q" else heads.num_kv_heads
    halves = data.unflatten(0, (num_heads, 2, heads.head_dim // 2, -1))
    return halves.transpose(1, 2).flatten(0, 3)


def _with_value_heads_in_turn(module: str, data: Tensor, heads: DeltaHeads) -> Tensor:
    """Our value heads lie together by their key head. In llama.cpp, each takes the next key head in turn."""

    def in_turn(by_key_head: Tensor, dim: int) -> Tensor:
        per_key_head = heads.num_value_heads // heads.num_key_heads
        grouped = by_key_head.unflatten(dim, (heads.num_key_heads, per_key_head, -1))
        return grouped.transpose(dim, dim + 1).flatten(dim, dim + 2)

    if module in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = data.split([heads.qkv_size - heads.value_size, heads.value_size])
        return torch.cat([queries_and_keys, in_turn(values, dim=0)])
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return in_turn(data, dim=0)
    return in_turn(data, dim=1) if module == "ssm_out" else data
