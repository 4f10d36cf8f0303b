"""Gemma 3's text model. Most layers have a sliding window, and those have a RoPE of their own."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model, read_windows
from qarl.model.hf_rope import read_rope, unimplemented
from qarl.model.specs import LayerSpec, MlpSpec, require_positive

KEYS = {
    "attention_bias",
    "cache_implementation",  # It only chooses among transformers' caches.
    "hidden_activation",
    "layer_types",
    "query_pre_attn_scalar",
    "rope_local_base_freq",
    "sliding_window",
    "use_bidirectional_attention",
    # Without layer_types, transformers makes them from the first. It saves that as the second.
    "sliding_window_pattern",
    "_sliding_window_pattern",
}


def read(hf: Any) -> ModelConfig:
    if hf.hidden_activation != "gelu_pytorch_tanh":
        raise unimplemented("hidden_activation", hf.hidden_activation)
    if hf.use_bidirectional_attention:
        raise unimplemented("use_bidirectional_attention", hf.use_bidirectional_attention)
    require_positive(query_pre_attn_scalar=hf.query_pre_attn_scalar, hidden_size=hf.hidden_size)
    scale, bias = hf.query_pre_attn_scalar**-0.5, hf.attention_bias

    layers = []
    for layer_type, window in zip(hf.layer_types, read_windows(hf), strict=True):
        rope = read_rope(hf, layer_type)
        layer = LayerSpec(
            read_attention(hf, scale, window, rope, qkv_bias=bias, output_bias=bias, qk_norm=True),
            MlpSpec(hf.intermediate_size, activation="gelu_tanh"),
            norm_after_mixer="post_attention_layernorm",
            norm_before_mlp="pre_feedforward_layernorm",
            norm_after_mlp="post_feedforward_layernorm",
        )
        layers.append(layer)
    return read_model(hf, layers, embedding_multiplier=hf.hidden_size**0.5, norm_offset=1.0)
