"""Qwen3: Llama with norms on queries and keys."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import WINDOW_KEYS, read_attention, read_model, read_windows
from qarl.model.specs import AttentionSpec, LayerSpec, MlpSpec

KEYS = {*WINDOW_KEYS, "attention_bias"}


def read(hf: Any) -> ModelConfig:
    mlp = MlpSpec(hf.intermediate_size)
    return read_model(hf, [LayerSpec(read_qwen3_attention(hf, window), mlp) for window in read_windows(hf)])


def read_qwen3_attention(hf: Any, window: int | None) -> AttentionSpec:
    return read_attention(hf, window=window, qkv_bias=hf.attention_bias, output_bias=hf.attention_bias, qk_norm=True)
