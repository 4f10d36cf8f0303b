"""Granite MoE: experts in every layer, and multipliers on embeddings, attention, residuals and logits."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.layouts import Layouts
from qarl.model.specs import LayerSpec, MoeSpec, require_positive

KEYS = {
    "attention_bias",
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "num_experts_per_tok",
    "num_local_experts",
    "residual_multiplier",
}

LAYOUTS = Layouts(
    published={
        "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
        "mlp.experts.gate_proj.weight": "block_sparse_moe.input_linear.weight",
        "mlp.experts.up_proj.weight": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj.weight": "block_sparse_moe.output_linear.weight",
    },
    in_memory={
        "mlp.gate.weight": "block_sparse_moe.router.weight",
        "mlp.experts.gate_proj.weight": "block_sparse_moe.experts.gate_up_proj",
        "mlp.experts.up_proj.weight": "block_sparse_moe.experts.gate_up_proj",
        "mlp.experts.down_proj.weight": "block_sparse_moe.experts.down_proj",
    },
    per_expert={
        "mlp.experts.gate_proj.weight": "block_sparse_moe.experts.{expert}.gate_proj.weight",
        "mlp.experts.up_proj.weight": "block_sparse_moe.experts.{expert}.up_proj.weight",
        "mlp.experts.down_proj.weight": "block_sparse_moe.experts.{expert}.down_proj.weight",
    },
)


def read(hf: Any) -> ModelConfig:
    require_positive(attention_multiplier=hf.attention_multiplier)
    bias = hf.attention_bias
    attention = read_attention(hf, qkv_bias=bias, output_bias=bias, scale=hf.attention_multiplier)
    moe = MoeSpec(hf.intermediate_size, hf.num_local_experts, hf.num_experts_per_tok, renormalize=True)
    return read_model(
        hf,
        [LayerSpec(attention, moe)] * hf.num_hidden_layers,
        embedding_multiplier=hf.embedding_multiplier,
        residual_multiplier=hf.residual_multiplier,
        logits_divisor=hf.logits_scaling,
        layouts=LAYOUTS,
    )
