"""Llama 2 and 3, and the models built like them, such as SmolLM2."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.specs import LayerSpec, MlpSpec

KEYS = {"attention_bias", "mlp_bias"}


def read(hf: Any) -> ModelConfig:
    attention = read_attention(hf, qkv_bias=hf.attention_bias, output_bias=hf.attention_bias)
    mlp = MlpSpec(hf.intermediate_size, bias=bool(hf.mlp_bias))
    return read_model(hf, [LayerSpec(attention, mlp)] * hf.num_hidden_layers)
