"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import WINDOW_KEYS, read_attention, read_model, read_windows
from qarl.model.specs import LayerSpec, MlpSpec

KEYS = WINDOW_KEYS


def read(hf: Any) -> ModelConfig:
    attentions = [read_attention(hf, window=window, qkv_bias=True) for window in read_windows(hf)]
    mlp = MlpSpec(hf.intermediate_size)
    return read_model(hf, [LayerSpec(attention, mlp) for attention in attentions])
