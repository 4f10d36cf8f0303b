"""Reading the keys that most families share. `hf` is the config as transformers has read it, with its defaults."""

from collections.abc import Sequence
from typing import Any

from qarl.errors import QarlError
from qarl.kernels.heads import AttentionHeads
from qarl.model.config import ModelConfig
from qarl.model.specs import AttentionSpec, LayerSpec, RopeSpec, require_positive

MOST_POSITIONS = 1 << 20

SHARED_KEYS = {
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "rope_theta",
    "rope_scaling",
    "tie_word_embeddings",
}
"""The keys of config.json that every family understands."""

_ROPE_SCALING_KEYS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}


def read_model(hf: Any, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    """A model of these layers. `fields` are those of `ModelConfig` in which the family differs from the defaults."""
    return ModelConfig(
        model_type=hf.model_type,
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        max_positions=_max_positions(hf),
        rms_norm_eps=hf.rms_norm_eps,
        tie_word_embeddings=bool(hf.tie_word_embeddings),
        layers=tuple(layers),
        stored_bytes=getattr(hf.dtype, "itemsize", 2),
        **fields,
    )


def read_attention(
    hf: Any, qkv_bias: bool = False, output_bias: bool = False, qk_norm: bool = False, scale: float | None = None
) -> AttentionSpec:
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    if scale is None:
        scale = head_dim**-0.5
    heads = AttentionHeads(hf.num_attention_heads, hf.num_key_value_heads, head_dim, scale)
    return AttentionSpec(heads, _read_rope(hf, head_dim), bool(qkv_bias), bool(output_bias), qk_norm)


def unimplemented(key: str, value: Any) -> QarlError:
    return QarlError(f"config.json sets {key} to {value!r:.80}, which qarl does not implement. Use a model without it.")


def _read_rope(hf: Any, head_dim: int) -> RopeSpec:
    parameters = dict(hf.rope_parameters)
    older_type = parameters.pop("type", "default")
    rope_type = parameters.pop("rope_type", older_type)
    if rope_type not in _ROPE_SCALING_KEYS:
        raise unimplemented("the RoPE scaling (rope_scaling or rope_parameters)", rope_type)
    if parameters.get("partial_rotary_factor") in (None, 1):
        parameters.pop("partial_rotary_factor", None)

    keys = ["rope_theta", *_ROPE_SCALING_KEYS[rope_type]]
    for key, value in parameters.items():
        if key not in keys:
            raise unimplemented(f"RoPE's {key}", value)
    values = {key: float(parameters[key]) for key in keys}
    require_positive(**values)
    if values.get("low_freq_factor", 0) > values.get("high_freq_factor", 0):
        raise ValueError("low_freq_factor must not exceed high_freq_factor.")
    return RopeSpec(head_dim, _max_positions(hf), **values)


def _max_positions(hf: Any) -> int:
    return min(hf.max_position_embeddings, MOST_POSITIONS)
