"""Layer specs: what each layer is made of, and which weights it has. mixers.py and layers.py run them.

Weights are named as in Llama's checkpoints. A family that stores them under other names says so in its `Layouts`.
"""

import math
from dataclasses import dataclass, replace

from qarl.kernels.activations import ActivationName
from qarl.kernels.cache import bytes_per_head
from qarl.kernels.delta import DeltaHeads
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
    """Projections are what --scheme quantizes and what LoRA adapts. Routers, small gates and the head are not."""
    is_output: bool = False
    """An output is computed from the GEMM before it. Every other GEMM of a mixer or an MLP reads that one's input."""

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
    qk_norm_across_heads: bool = False
    """Whether that norm takes all of a token's heads as one vector."""
    output_gate: bool = False
    """Whether q_proj gives a gate after each head's query. Its sigmoid multiplies the head's result."""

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
            f"{layer}.self_attn.q_proj": (2 * q_size if self.output_gate else q_size, hidden_size),
            f"{layer}.self_attn.k_proj": (k_size, hidden_size),
            f"{layer}.self_attn.v_proj": (v_size, hidden_size),
        }
        output: dict[str, Shape] = {f"{layer}.self_attn.o_proj": (hidden_size, q_size)}
        return [GemmSpec(qkv, self.qkv_bias), GemmSpec(output, self.output_bias, is_output=True)]

    def norms(self, layer: str) -> dict[str, Shape]:
        if not self.qk_norm:
            return {}
        q_size = k_size = self.heads.head_dim
        if self.qk_norm_across_heads:
            q_size, k_size, _ = self.heads.qkv_sizes
        return {f"{layer}.self_attn.q_norm": (q_size,), f"{layer}.self_attn.k_norm": (k_size,)}

    def small_weights(self, layer: str) -> dict[str, Shape]:
        return {}


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short convolution, and then a recurrence that keeps one matrix for each value head."""

    heads: DeltaHeads

    is_recurrent = True

    def __post_init__(self) -> None:
        heads = self.heads
        require_positive(
            linear_num_key_heads=heads.num_key_heads,
            linear_num_value_heads=heads.num_value_heads,
            linear_key_head_dim=heads.key_dim,
            linear_value_head_dim=heads.value_dim,
            linear_conv_kernel_dim=heads.conv_size,
        )
        if heads.num_value_heads % heads.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads.")

    @property
    def bytes_per_state(self) -> int:
        return self.heads.state_bytes

    def bytes_per_page(self, cache_format: Format) -> int:
        return 0

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        heads, module = self.heads, f"{layer}.linear_attn"
        # b sets how much a token writes and a how fast the state decays, so their errors would add up along a text.
        gate = (heads.num_value_heads, hidden_size)
        qkvz: dict[str, Shape] = {
            f"{module}.in_proj_qkv": (heads.qkv_size, hidden_size),
            f"{module}.in_proj_z": (heads.value_size, hidden_size),
        }
        return [
            GemmSpec({f"{module}.in_proj_b": gate, f"{module}.in_proj_a": gate}, is_projection=False),
            GemmSpec(qkvz),
            GemmSpec({f"{module}.out_proj": (hidden_size, heads.value_size)}, is_output=True),
        ]

    def norms(self, layer: str) -> dict[str, Shape]:
        """Its own norm is a part of its kernel, and takes no `ModelConfig.norm_offset`."""
        return {}

    def small_weights(self, layer: str) -> dict[str, Shape]:
        """The weights that belong to no GEMM and no norm, by their full names."""
        heads, module = self.heads, f"{layer}.linear_attn"
        return {
            f"{module}.conv1d.weight": (heads.qkv_size, 1, heads.conv_size),
            f"{module}.A_log": (heads.num_value_heads,),
            f"{module}.dt_bias": (heads.num_value_heads,),
            f"{module}.norm.weight": (heads.value_dim,),
        }


@dataclass(frozen=True)
class MlpSpec:
    """`down(activation(gate(x)) * up(x))`."""

    intermediate_size: int
    bias: bool = False
    activation: ActivationName = "silu"

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        return _mlp_gemms(f"{layer}.mlp", (self.intermediate_size, hidden_size), self.bias)


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of SwiGLU experts, chosen by a softmax router."""

    intermediate_size: int
    num_experts: int
    top_k: int
    renormalize: bool
    """Whether the weights of a token's chosen experts are scaled to sum to 1."""
    shared_size: int = 0
    """The intermediate size of an expert that every token takes, weighted by a sigmoid gate. With 0 there is none."""

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.num_experts:
            raise ValueError("num_experts_per_tok must be from 1 to the number of experts.")

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        gemms = [GemmSpec({f"{layer}.mlp.gate": (self.num_experts, hidden_size)}, is_projection=False)]
        gemms += _mlp_gemms(f"{layer}.mlp.experts", (self.num_experts, self.intermediate_size, hidden_size))
        if self.shared_size:
            gemms.append(GemmSpec({f"{layer}.mlp.shared_expert_gate": (1, hidden_size)}, is_projection=False))
            gemms += _mlp_gemms(f"{layer}.mlp.shared_expert", (self.shared_size, hidden_size))
        return gemms


def _mlp_gemms(module: str, up: Shape, bias: bool = False) -> list[GemmSpec]:
    *experts, intermediate_size, hidden_size = up
    return [
        GemmSpec({f"{module}.gate_proj": up, f"{module}.up_proj": up}, bias),
        GemmSpec({f"{module}.down_proj": (*experts, hidden_size, intermediate_size)}, bias, is_output=True),
    ]


@dataclass(frozen=True)
class LayerSpec:
    """`x += norm_after(mixer(norm_before(x)))`, and then the same with the MLP. Only the mixer sees earlier tokens.

    Each norm is given by its name, or is None if the layer has none there.
    """

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoeSpec
    norm_before_mixer: str | None = "input_layernorm"
    norm_after_mixer: str | None = None
    norm_before_mlp: str | None = "post_attention_layernorm"
    norm_after_mlp: str | None = None

    def gemms(self, layer: str, hidden_size: int) -> list[GemmSpec]:
        return self.mixer.gemms(layer, hidden_size) + self.mlp.gemms(layer, hidden_size)

    def norms(self, layer: str, hidden_size: int) -> dict[str, Shape]:
        names = [self.norm_before_mixer, self.norm_after_mixer, self.norm_before_mlp, self.norm_after_mlp]
        own: dict[str, Shape] = {f"{layer}.{name}": (hidden_size,) for name in names if name}
        return own | self.mixer.norms(layer)


def require_positive(**values: float | None) -> None:
    """Each keyword is the key of config.json that its value came from."""
    for key, value in values.items():
        if value is None or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number.")
