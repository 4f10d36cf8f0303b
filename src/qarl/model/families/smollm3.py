"""SmolLM3: Llama with no RoPE in some layers."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import WINDOW_KEYS, read_attention, read_model, read_windows
from qarl.model.hf_rope import no_rope, read_rope
from qarl.model.specs import LayerSpec, MlpSpec

KEYS = {*WINDOW_KEYS, "attention_bias", "mlp_bias", "no_rope_layer_interval", "no_rope_layers"}


def read(hf: Any) -> ModelConfig:
    if len(hf.no_rope_layers) < hf.num_hidden_layers:
        raise ValueError("no_rope_layers must have an entry for each layer.")
    bias = hf.attention_bias
    mlp = MlpSpec(hf.intermediate_size, bias=bool(hf.mlp_bias))
    layers = []
    # Despite its name, no_rope_layers has a 1 for each layer that does have RoPE.
    for window, has_rope in zip(read_windows(hf), hf.no_rope_layers, strict=False):
        rope = read_rope(hf) if has_rope else no_rope(hf)
        layers.append(LayerSpec(read_attention(hf, window=window, rope=rope, qkv_bias=bias, output_bias=bias), mlp))
    return read_model(hf, layers)
