"""Qwen3.5's dense text model: most layers are gated DeltaNet, and the others attention with an output gate."""

from typing import Any

from qarl.kernels.delta import DeltaHeads
from qarl.model.config import ModelConfig
from qarl.model.hf_config import read_attention, read_model
from qarl.model.hf_rope import read_rope, unimplemented
from qarl.model.layouts import Layouts
from qarl.model.specs import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec, MoeSpec

# transformers ignores these keys, but configs have them, and another value would describe another model.
_IMPLEMENTED_VALUES: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "mamba_ssm_dtype": ("float32",),
    "mlp_only_layers": ([],),
    "norm_topk_prob": (True,),
    "output_gate_type": ("silu", "swish"),
}
KEYS = {
    *_IMPLEMENTED_VALUES,
    "attention_bias",
    "full_attention_interval",
    "layer_types",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "partial_rotary_factor",
    # These describe the layers that draft tokens for speculative decoding, which are not a part of the policy.
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
}
# The mrope keys share the channels among an image's time, height and width. In text, all three are the position.
_ROPE_KEYS = {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}


def read(hf: Any) -> ModelConfig:
    return read_qwen3_5(hf, MlpSpec(hf.intermediate_size), Layouts())


def read_qwen3_5(hf: Any, mlp: MlpSpec | MoeSpec, layouts: Layouts) -> ModelConfig:
    """The dense and the MoE models differ only in their MLPs."""
    for key, values in _IMPLEMENTED_VALUES.items():
        if getattr(hf, key, None) not in (None, *values):
            raise unimplemented(key, getattr(hf, key))

    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {
        "full_attention": _read_attention(hf),
        "linear_attention": _read_delta_net(hf),
    }
    layers = []
    for layer_type in hf.layer_types:
        if layer_type not in mixers:
            raise unimplemented("layer_types", layer_type)
        layers.append(LayerSpec(mixers[layer_type], mlp))
    return read_model(hf, layers, norm_offset=1.0, layouts=layouts)


def _read_attention(hf: Any) -> AttentionSpec:
    rope, bias = read_rope(hf, keys=_ROPE_KEYS), hf.attention_bias
    return read_attention(hf, rope=rope, qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=True)


def _read_delta_net(hf: Any) -> DeltaNetSpec:
    heads = DeltaHeads(
        num_key_heads=hf.linear_num_key_heads,
        num_value_heads=hf.linear_num_value_heads,
        key_dim=hf.linear_key_head_dim,
        value_dim=hf.linear_value_head_dim,
        conv_size=hf.linear_conv_kernel_dim,
    )
    return DeltaNetSpec(heads)
