"""Qwen3-MoE: Qwen3 with experts in some or all of its layers."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.families.qwen3 import read_qwen3_attention
from qarl.model.hf_config import read_model
from qarl.model.layouts import Layouts
from qarl.model.specs import LayerSpec, MlpSpec, MoeSpec

KEYS = {
    "attention_bias",
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_intermediate_size",
    "norm_topk_prob",
    "num_experts",
    "num_experts_per_tok",
    "num_local_experts",  # Another name for num_experts.
    "sliding_window",
    "use_sliding_window",
}

LAYOUTS = Layouts(
    published={
        "mlp.experts.gate_proj.weight": "mlp.experts.{expert}.gate_proj.weight",
        "mlp.experts.up_proj.weight": "mlp.experts.{expert}.up_proj.weight",
        "mlp.experts.down_proj.weight": "mlp.experts.{expert}.down_proj.weight",
    },
    in_memory={
        "mlp.experts.gate_proj.weight": "mlp.experts.gate_up_proj",
        "mlp.experts.up_proj.weight": "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj.weight": "mlp.experts.down_proj",
    },
)


def read(hf: Any) -> ModelConfig:
    attention = read_qwen3_attention(hf, hf.sliding_window)
    layers = [LayerSpec(attention, _read_mlp(hf, index)) for index in range(hf.num_hidden_layers)]
    return read_model(hf, layers, layouts=LAYOUTS)


def _read_mlp(hf: Any, index: int) -> MlpSpec | MoeSpec:
    if not hf.num_experts or (index + 1) % hf.decoder_sparse_step or index in hf.mlp_only_layers:
        return MlpSpec(hf.intermediate_size)
    return MoeSpec(hf.moe_intermediate_size, hf.num_experts, hf.num_experts_per_tok, hf.norm_topk_prob)
