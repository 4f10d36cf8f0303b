"""Mistral: Llama with a sliding window, if its config sets one."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model, read_windows
from qarl.model.specs import LayerSpec, MlpSpec

KEYS = {"layer_types", "sliding_window"}


def read(hf: Any) -> ModelConfig:
    windows = [hf.sliding_window] * hf.num_hidden_layers
    if getattr(hf, "layer_types", None):  # Ministral 8B has the window only in some layers.
        windows = read_windows(hf)
    mlp = MlpSpec(hf.intermediate_size)
    return read_model(hf, [LayerSpec(read_attention(hf, window=window), mlp) for window in windows])
