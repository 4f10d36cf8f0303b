"""Granite 4's dense models. The type also covers Mamba layers and experts, which are refused."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.config_keys import require_values, unimplemented
from qarl.model.families.granite import GRANITE_KEYS, read_granite
from qarl.model.hf_rope import no_rope, read_rope
from qarl.model.layouts import Layouts
from qarl.model.specs import MlpSpec

# These have no effect in a model without Mamba layers or experts.
_UNUSED_KEYS = {
    "init_method",
    "mamba_chunk_size",
    "mamba_conv_bias",
    "mamba_d_conv",
    "mamba_d_head",
    "mamba_d_state",
    "mamba_expand",
    "mamba_n_groups",
    "mamba_n_heads",
    "mamba_proj_bias",
    "num_experts_per_tok",
    "time_step_limit",
}
KEYS = {
    *GRANITE_KEYS,
    *_UNUSED_KEYS,
    "layer_types",
    "layers_block_type",  # Another name for layer_types.
    "normalization_function",
    "num_local_experts",
    "position_embedding_type",
    "shared_intermediate_size",
}

_SHARED_MLP = {
    "mlp.gate_proj.weight": "shared_mlp.input_linear.weight",
    "mlp.up_proj.weight": "shared_mlp.input_linear.weight",
    "mlp.down_proj.weight": "shared_mlp.output_linear.weight",
}
LAYOUTS = Layouts(published=_SHARED_MLP, in_memory=_SHARED_MLP)


def read(hf: Any) -> ModelConfig:
    # Newer versions of transformers rename "attention" as they read it.
    if set(hf.layer_types) - {"attention", "full_attention"}:
        raise unimplemented("layer_types", "mamba")
    if hf.position_embedding_type not in ("rope", "nope", None):
        raise unimplemented("position_embedding_type", hf.position_embedding_type)
    require_values(hf, num_local_experts=0, normalization_function="rmsnorm")
    rope = read_rope(hf) if hf.position_embedding_type == "rope" else no_rope(hf)
    return read_granite(hf, MlpSpec(hf.shared_intermediate_size), LAYOUTS, rope)
