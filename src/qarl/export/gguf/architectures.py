"""Which of llama.cpp's architectures runs each family, and which of a family's options it lacks.

An architecture is a fixed forward. It would run a model with another option all the same, and give other results.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qarl.errors import QarlError
from qarl.export.gguf.blocks import BLOCK_SIZE
from qarl.model.config import ModelConfig
from qarl.model.rope import RopeSpec
from qarl.model.specs import AttentionSpec, DeltaNetSpec, MoeSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    rotates_neighbours: bool = False
    """Whether its RoPE pairs each channel with the next one. Ours pairs the two halves of a head."""
    rope_tensors: tuple[str, ...] = ()
    """Where it reads a divisor for each of RoPE's frequencies. Without that it has only linear scaling and YaRN."""
    biases: tuple[str, ...] = ()
    """The GEMMs that may have a bias."""
    has_own_head_dim: bool = True
    """If not, the heads together must be as wide as the hidden state."""
    has_multipliers: bool = False
    fuses_gemms: bool = False
    """Whether q, k and v are one tensor, and gate and up another."""
    norm_before_mlp: str = "ffn_norm"
    no_rope_every: int | None = None
    """Every nth layer has no RoPE."""
    full_attention_every: int | None = None
    """Every nth layer attends to all tokens, and the others have a window or are recurrent."""


def _like_llama(name: str, has_multipliers: bool) -> Architecture:
    return Architecture(
        name,
        rotates_neighbours=True,
        rope_tensors=("rope_freqs",),
        biases=("q_proj", "o_proj", "gate_proj", "down_proj"),
        has_multipliers=has_multipliers,
    )


ARCHITECTURES = {
    "llama": _like_llama("llama", has_multipliers=False),
    "mistral": _like_llama("llama", has_multipliers=False),
    "granite": _like_llama("granite", has_multipliers=True),
    "granitemoe": _like_llama("granitemoe", has_multipliers=True),
    "granitemoehybrid": _like_llama("granite", has_multipliers=True),
    "qwen2": Architecture("qwen2", biases=("q_proj",), has_own_head_dim=False),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe"),
    "qwen3_5_text": Architecture("qwen35", norm_before_mlp="post_attention_norm", full_attention_every=4),
    "qwen3_5_moe_text": Architecture("qwen35moe", norm_before_mlp="post_attention_norm", full_attention_every=4),
    "smollm3": Architecture("smollm3", rotates_neighbours=True, no_rope_every=4),
    "phi3": Architecture(
        "phi3", rope_tensors=("rope_factors_short", "rope_factors_long"), has_own_head_dim=False, fuses_gemms=True
    ),
    "olmo2": Architecture("olmo2", has_own_head_dim=False),
    "gemma3_text": Architecture("gemma3", full_attention_every=6),
}
"""By `model_type`."""


def find_architecture(config: ModelConfig) -> Architecture:
    remedy = "Use --format compressed-tensors."
    if config.model_type not in ARCHITECTURES:
        raise QarlError(f"models of type {config.model_type} have no GGUF export. {remedy}")
    architecture = ARCHITECTURES[config.model_type]
    for option in _lacking_options(config, architecture):
        raise QarlError(f"llama.cpp cannot run a {config.model_type} model with {option}. {remedy}")
    return architecture


def attention_specs(config: ModelConfig) -> list[AttentionSpec]:
    return [layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionSpec)]


def main_rope(config: ModelConfig) -> RopeSpec:
    """The RoPE of the layers that see furthest."""
    rotating = [attention for attention in attention_specs(config) if attention.rope.rotary_dim]
    return max(rotating, key=lambda attention: attention.heads.window or math.inf).rope


def _lacking_options(config: ModelConfig, architecture: Architecture) -> Iterator[str]:
    yield from _lacking_in_layers(config, architecture)
    for gemm in config.gemms:
        kind = gemm.name.rpartition(".")[2]
        if gemm.bias and kind not in architecture.biases:
            yield f"a bias in {kind}"
    for layer in config.layers:
        if isinstance(layer.mlp, MoeSpec) and not layer.mlp.renormalize:
            yield "norm_topk_prob switched off"
        if isinstance(layer.mixer, DeltaNetSpec):
            yield from _lacking_in_delta_net(layer.mixer)
        else:
            yield from _lacking_in_attention(layer.mixer, config, architecture)


def _lacking_in_layers(config: ModelConfig, architecture: Architecture) -> Iterator[str]:
    if len({layer.mlp for layer in config.layers}) > 1:
        yield "experts in only some of its layers"
    if not attention_specs(config):
        yield "no attention layer"
    if not any(attention.rope.rotary_dim for attention in attention_specs(config)):
        yield "no RoPE in any layer"
    if architecture.name.endswith("moe") and not config.has_experts:
        yield "no experts"
    for number, layer in enumerate(config.layers, start=1):
        mixer = layer.mixer
        if every := architecture.full_attention_every:
            is_full = isinstance(mixer, AttentionSpec) and mixer.heads.window is None
            if is_full != (number % every == 0):
                yield f"layer_types other than full attention in every {every}th layer"
        if (every := architecture.no_rope_every) and isinstance(mixer, AttentionSpec):
            has_rope = mixer.rope.rotary_dim > 0
            if has_rope == (number % every == 0):
                yield f"no_rope_layers other than every {every}th"


def _lacking_in_attention(attention: AttentionSpec, config: ModelConfig, architecture: Architecture) -> Iterator[str]:
    heads, rope = attention.heads, attention.rope
    if not architecture.has_own_head_dim and heads.num_heads * heads.head_dim != config.hidden_size:
        yield "a head_dim of its own"
    if rope.rope_type in ("llama3", "longrope") and not architecture.rope_tensors:
        yield f"the RoPE scaling {rope.rope_type}"
    if rope.rope_type == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        yield "YaRN's beta_fast, beta_slow or truncate changed"
    if architecture.name == "gemma3":
        # llama.cpp does not read the scale. It tells the 27B model, whose scale is another, by its 62 layers.
        scalar = config.hidden_size // heads.num_heads if len(config.layers) == 62 else heads.head_dim
        if not math.isclose(heads.scale, scalar**-0.5):
            yield f"a query_pre_attn_scalar other than {scalar}"
        if heads.window and rope.rope_type != "default":
            yield "RoPE scaling in its sliding layers"


def _lacking_in_delta_net(delta_net: DeltaNetSpec) -> Iterator[str]:
    heads = delta_net.heads
    if heads.key_dim != heads.value_dim:
        yield "linear_key_head_dim and linear_value_head_dim that differ"
    # llama.cpp has the value heads in another order, so each must be whole blocks of out_proj's inputs.
    if heads.value_dim % BLOCK_SIZE:
        yield f"a linear_value_head_dim that is no multiple of {BLOCK_SIZE}"
