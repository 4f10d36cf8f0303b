"""OLMo 2: norms after attention and the MLP in place of those before, and on all heads' queries and keys at once."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.specs import LayerSpec, MlpSpec

KEYS = {"attention_bias"}


def read(hf: Any) -> ModelConfig:
    bias = hf.attention_bias
    layer = LayerSpec(
        read_attention(hf, qkv_bias=bias, output_bias=bias, qk_norm=True, qk_norm_across_heads=True),
        MlpSpec(hf.intermediate_size),
        norm_before_mixer=None,
        norm_after_mixer="post_attention_layernorm",
        norm_before_mlp=None,
        norm_after_mlp="post_feedforward_layernorm",
    )
    return read_model(hf, [layer] * hf.num_hidden_layers)
