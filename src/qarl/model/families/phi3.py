"""Phi-3, Phi-4 and Phi-4-mini: Mistral with fused projections in its checkpoints, partial rotary and LongRoPE."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.config_keys import require_values
from qarl.model.hf_config import read_attention, read_model
from qarl.model.hf_rope import read_rope
from qarl.model.layouts import Layouts
from qarl.model.specs import LayerSpec, MlpSpec

# Published configs have these keys, with these values. transformers does not read them.
_FIXED = {"attention_bias": False, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}
KEYS = {*_FIXED, "partial_rotary_factor", "sliding_window"}

_FUSED = {
    "self_attn.q_proj.weight": "self_attn.qkv_proj.weight",
    "self_attn.k_proj.weight": "self_attn.qkv_proj.weight",
    "self_attn.v_proj.weight": "self_attn.qkv_proj.weight",
    "mlp.gate_proj.weight": "mlp.gate_up_proj.weight",
    "mlp.up_proj.weight": "mlp.gate_up_proj.weight",
}
LAYOUTS = Layouts(published=_FUSED, in_memory=_FUSED)


def read(hf: Any) -> ModelConfig:
    require_values(hf, **_FIXED)
    rope = read_rope(hf, keys={"partial_rotary_factor"})
    layer = LayerSpec(read_attention(hf, window=hf.sliding_window, rope=rope), MlpSpec(hf.intermediate_size))
    return read_model(hf, [layer] * hf.num_hidden_layers, layouts=LAYOUTS)
