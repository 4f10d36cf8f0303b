"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.specs import LayerSpec, MlpSpec

# sliding_window has no effect without use_sliding_window, which is refused.
KEYS = {"sliding_window"}


def read(hf: Any) -> ModelConfig:
    attention = read_attention(hf, qkv_bias=True)
    mlp = MlpSpec(hf.intermediate_size)
    return read_model(hf, [LayerSpec(attention, mlp)] * hf.num_hidden_layers)
