"""Granite 3: Llama with multipliers on embeddings, attention, residuals and logits."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.layouts import Layouts
from qarl.model.rope import RopeSpec
from qarl.model.specs import LayerSpec, MlpSpec, MoeSpec, require_positive

GRANITE_KEYS = {
    "attention_bias",
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "residual_multiplier",
}
KEYS = {*GRANITE_KEYS, "mlp_bias"}


def read(hf: Any) -> ModelConfig:
    mlp = MlpSpec(hf.intermediate_size, bias=bool(hf.mlp_bias))
    return read_granite(hf, mlp, Layouts())


def read_granite(hf: Any, mlp: MlpSpec | MoeSpec, layouts: Layouts, rope: RopeSpec | None = None) -> ModelConfig:
    """The Granite families differ only in their MLPs, and in whether they have RoPE."""
    require_positive(attention_multiplier=hf.attention_multiplier)
    bias = hf.attention_bias
    attention = read_attention(hf, qkv_bias=bias, output_bias=bias, scale=hf.attention_multiplier, rope=rope)
    return read_model(
        hf,
        [LayerSpec(attention, mlp)] * hf.num_hidden_layers,
        embedding_multiplier=hf.embedding_multiplier,
        residual_multiplier=hf.residual_multiplier,
        logits_divisor=hf.logits_scaling,
        layouts=layouts,
    )
