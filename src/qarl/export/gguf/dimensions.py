"""The keys that tell llama.cpp a model's sizes and constants."""

import logging
import math

from gguf import GGUFWriter, RopeScalingType

from qarl.export.gguf.architectures import Architecture, attention_specs, main_rope
from qarl.export.gguf.blocks import as_floats
from qarl.model.config import ModelConfig
from qarl.model.rope import RopeSpec, frequency_multipliers
from qarl.model.specs import DeltaNetSpec, MlpSpec, MoeSpec

logger = logging.getLogger(__name__)


def add_dimensions(writer: GGUFWriter, config: ModelConfig, architecture: Architecture) -> None:
    heads = attention_specs(config)[0].heads
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(len(config.layers))
    writer.add_embedding_length(config.hidden_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(heads.num_heads)
    writer.add_head_count_kv(heads.num_kv_heads)
    writer.add_key_length(heads.head_dim)
    writer.add_value_length(heads.head_dim)
    if architecture.has_multipliers:
        writer.add_attention_scale(heads.scale)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_divisor)
    _add_context(writer, config, architecture)
    _add_rope(writer, main_rope(config), architecture)
    _add_mlp(writer, config.layers[0].mlp)
    if isinstance(delta_net := config.layers[0].mixer, DeltaNetSpec):
        _add_delta_net(writer, delta_net, main_rope(config), architecture)


def _add_context(writer: GGUFWriter, config: ModelConfig, architecture: Architecture) -> None:
    context = config.max_positions
    sliding = next((attention for attention in attention_specs(config) if attention.heads.window), None)
    window = sliding.heads.window if sliding else None
    if sliding and window and architecture.full_attention_every:
        writer.add_sliding_window(window)
        writer.add_rope_freq_base_swa(sliding.rope.rope_theta)
    elif window and window < context:
        logger.warning(
            "llama.cpp has no sliding window for a %s model, so the export's context is that window: %d tokens.",
            config.model_type,
            window,
        )
        context = window
    writer.add_context_length(context)


def _add_rope(writer: GGUFWriter, rope: RopeSpec, architecture: Architecture) -> None:
    writer.add_rope_dimension_count(rope.rotary_dim)
    writer.add_rope_freq_base(rope.rope_theta)
    attention_factor = rope.attention_factor
    if rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope.rope_type))
        writer.add_rope_scaling_factor(rope.factor)
    elif rope.rope_type != "default":
        divisors = as_floats((1 / frequency_multipliers(rope)).float())
        for name in architecture.rope_tensors:
            writer.add_tensor(f"{name}.weight", divisors.data.numpy(), raw_dtype=divisors.type)
    if rope.rope_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(int(rope.original_max_position_embeddings))
        # llama.cpp applies YaRN's usual factor by itself.
        attention_factor /= 1 + 0.1 * math.log(rope.factor)
    if attention_factor != 1:
        writer.add_rope_scaling_attn_factors(attention_factor)


def _add_mlp(writer: GGUFWriter, mlp: MlpSpec | MoeSpec) -> None:
    writer.add_feed_forward_length(mlp.intermediate_size)
    if isinstance(mlp, MoeSpec):
        writer.add_expert_count(mlp.num_experts)
        writer.add_expert_used_count(mlp.top_k)
        writer.add_expert_feed_forward_length(mlp.intermediate_size)
        if mlp.shared_size:
            writer.add_expert_shared_feed_forward_length(mlp.shared_size)


def _add_delta_net(writer: GGUFWriter, delta_net: DeltaNetSpec, rope: RopeSpec, architecture: Architecture) -> None:
    """llama.cpp keeps these sizes under the names of Mamba's."""
    heads = delta_net.heads
    assert architecture.full_attention_every
    writer.add_full_attention_interval(architecture.full_attention_every)
    writer.add_ssm_conv_kernel(heads.conv_size)
    writer.add_ssm_state_size(heads.key_dim)
    writer.add_ssm_group_count(heads.num_key_heads)
    writer.add_ssm_time_step_rank(heads.num_value_heads)
    writer.add_ssm_inner_size(heads.value_size)
    # Qwen3.5 deals RoPE's frequencies in turn to an image's time, height and width. In text, each is the position.
    num_frequencies = rope.rotary_dim // 2
    sections = [len(range(first, num_frequencies, 3)) for first in range(3)]
    writer.add_rope_dimension_sections([*sections, 0])
