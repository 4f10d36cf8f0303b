"""Reading the keys that most families share. `hf` is the config as transformers has read it, with its defaults."""

from collections.abc import Sequence
from typing import Any

from qarl.kernels.heads import AttentionHeads
from qarl.model.config import ModelConfig
from qarl.model.config_keys import unimplemented
from qarl.model.hf_rope import head_dim, max_positions, read_rope
from qarl.model.rope import RopeSpec
from qarl.model.specs import AttentionSpec, LayerSpec, require_positive

SHARED_KEYS = {
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "rope_theta",
    "rope_scaling",
    "tie_word_embeddings",
}
"""The keys of config.json that every family understands."""
WINDOW_KEYS = {"layer_types", "max_window_layers", "sliding_window", "use_sliding_window"}
"""The keys from which transformers works out what `read_windows` reads, in Qwen and SmolLM3."""


def read_model(hf: Any, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    """A model of these layers. `fields` are those of `ModelConfig` in which the family differs from the defaults."""
    return ModelConfig(
        model_type=hf.model_type,
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        max_positions=max_positions(hf),
        rms_norm_eps=hf.rms_norm_eps,
        tie_word_embeddings=bool(hf.tie_word_embeddings),
        layers=tuple(layers),
        stored_bytes=getattr(hf.dtype, "itemsize", 2),
        **fields,
    )


def read_attention(
    hf: Any, scale: float | None = None, window: int | None = None, rope: RopeSpec | None = None, **fields: Any
) -> AttentionSpec:
    """`fields` are those of `AttentionSpec` in which the family differs from the defaults."""
    size = head_dim(hf)
    rope = rope or read_rope(hf)
    if window is not None:
        require_positive(sliding_window=window)
    heads = AttentionHeads(
        hf.num_attention_heads,
        hf.num_key_value_heads,
        size,
        scale=size**-0.5 if scale is None else scale,
        window=window if window and window < rope.max_positions else None,
        rotary_dim=None if rope.rotary_dim == size else rope.rotary_dim,
    )
    return AttentionSpec(heads, rope, **fields)


def read_windows(hf: Any) -> list[int | None]:
    """Each layer's window, in a family whose `layer_types` say which layers have one."""
    windows = {"full_attention": None, "sliding_attention": hf.sliding_window}
    for layer_type in hf.layer_types:
        if layer_type not in windows:
            raise unimplemented("layer_types", layer_type)
    if "sliding_attention" in hf.layer_types and hf.sliding_window is None:
        raise ValueError("layer_types has sliding_attention, but sliding_window is not set or not switched on.")
    return [windows[layer_type] for layer_type in hf.layer_types]
