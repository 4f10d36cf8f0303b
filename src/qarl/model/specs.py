"""Layer specs: what each layer of a model is made of, and which weights it has. layers.py runs them.

Weights are named as in Llama's checkpoints. A family that stores them under other names says so in its `Layouts`.
"""

import math
from dataclasses import dataclass, replace

from qarl.kernels.cache import bytes_per_head
from qarl.kernels.heads import AttentionHeads
from qarl.model.rope import RopeSpec
from qarl.quant.formats import Format
from qarl.records import PAGE_SIZE

Shape = tuple[int, ...]


@dataclass(frozen=True)
class GemmSpec:
    """Matrices that read the same input, and so run as one GEMM, here and in serving engines."""

    shapes: dict[str, Shape]
    """[outputs, inputs] of each matrix, by its name. Experts are stacked: [experts, outputs, inputs]."""
    bias: bool = False
    is_projection: bool = True
    """Projections are what --scheme quantizes and what LoRA adapts. Routers and the head are not."""

    @property
    def name(self) -> str:
        """A GEMM goes by the name of its first matrix."""
        return next(iter(self.shapes))

    @property
    def outputs(self) -> dict[str, slice]:
        """Which of the GEMM's outputs belong to each matrix."""
        outputs = {}
        start = 0
        for name, shape in self.shapes.items():
            outputs[name] = slice(start, start + shape[-2])
            start += shape[-2]
        return outputs


@dataclass(frozen=True)
class AttentionSpec:
    heads: AttentionHeads
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """Whether each head's query and key are normalized before they are rotated."""

    is_recurrent = False
    bytes_per_state = 0

    def __post_init__(self) -> None:
        heads = self.heads
        if heads.num_kv_heads <= 0 or heads.num_heads % heads.num_kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads.")
        if heads.head_dim <= 0 or heads.head_dim % 2:
            raise ValueError("head_dim must be even and positive.")

    def bytes_per_page(self, cache_format: Format) -> int:
        heads = replace(self.heads, cache_format=cache_format)
        return PAGE_SIZE * 2 * heads.num_kv_heads * bytes_per_head(heads)

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        q_size, k_size, v_size = self.heads.qkv_sizes
        qkv: dict[str, Shape] = {
            f"{layer}.self_attn.q_proj": (q_size, hidden_size),
            f"{layer}.self_attn.k_proj": (k_size, hidden_size),
            f"{layer}.self_attn.v_proj": (v_size, hidden_size),
        }
        output: dict[str, Shape] = {f"{layer}.self_attn.o_proj": (hidden_size, q_size)}
        return [GemmSpec(qkv, self.qkv_bias), GemmSpec(output, self.output_bias)]

    def norms(self, layer: str) -> dict[str, Shape]:
        if not self.qk_norm:
            return {}
        shape = (self.heads.head_dim,)
        return {f"{layer}.self_attn.q_norm": shape, f"{layer}.self_attn.k_norm": shape}


@dataclass(frozen=True)
class MlpSpec:
    """A SwiGLU MLP."""

    intermediate_size: int
    bias: bool = False

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        up = (self.intermediate_size, hidden_size)
        down = (hidden_size, self.intermediate_size)
        return [
            GemmSpec({f"{layer}.mlp.gate_proj": up, f"{layer}.mlp.up_proj": up}, self.bias),
            GemmSpec({f"{layer}.mlp.down_proj": down}, self.bias),
        ]


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of SwiGLU experts, chosen by a softmax router."""

    intermediate_size: int
    num_experts: int
    top_k: int
    renormalize: bool
    """Whether the weights of a token's chosen experts are scaled to sum to 1."""

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.num_experts:
            raise ValueError("num_experts_per_tok must be from 1 to the number of experts.")

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        experts = f"{layer}.mlp.experts"
        up = (self.num_experts, self.intermediate_size, hidden_size)
        down = (self.num_experts, hidden_size, self.intermediate_size)
        return [
            GemmSpec({f"{layer}.mlp.gate": (self.num_experts, hidden_size)}, is_projection=False),
            GemmSpec({f"{experts}.gate_proj": up, f"{experts}.up_proj": up}),
            GemmSpec({f"{experts}.down_proj": down}),
        ]


@dataclass(frozen=True)
class LayerSpec:
    """`x += mixer(norm(x))`, and then `x += mlp(norm(x))`. The mixer is the part that sees earlier tokens."""

    mixer: AttentionSpec
    mlp: MlpSpec | MoeSpec
    norm_before_mixer: str = "input_layernorm"
    norm_before_mlp: str = "post_attention_layernorm"

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        return self.mixer.gemms(layer, hidden_size) + self.mlp.gemms(layer, hidden_size)

    def norms(self, layer: str, hidden_size: int) -> dict[str, Shape]:
        return {
            f"{layer}.{self.norm_before_mixer}": (hidden_size,),
            f"{layer}.{self.norm_before_mlp}": (hidden_size,),
            **self.mixer.norms(layer),
        }


def require_positive(**values: float | None) -> None:
    """Each keyword is the key of config.json that its value came from."""
    for key, value in values.items():
        if value is None or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number.")
