"""A model's dimensions and switches, and the names and shapes of its weights."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from qarl.errors import QarlError
from qarl.records import Heads

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"


def block_of(name: str) -> str:
    """The weights whose gradients are complete together: a layer, the embedding, or all that follows the layers."""
    if layer := re.match(r"model\.layers\.\d+", name):
        return layer[0]
    return EMBEDDING if name.startswith(EMBEDDING) else FINAL_NORM


def adapter_names(name: str) -> tuple[str, str]:
    """Of a weight's low-rank factors A and B."""
    layer = name.removesuffix(".weight")
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    renormalize: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: Heads
    eps: float
    positions: int
    rope: dict[str, float] = field(hash=False)
    """`rope_theta`, and the keys of a linear or Llama 3 scaling."""
    tied: bool
    biased: frozenset[str]
    """The projections that have a bias, by the last part of their names."""
    qk_norm: bool
    experts: Experts | None
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float
    stored_bytes: int = field(default=2, compare=False)
    """Of each weight in the checkpoint, by the config's word."""

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied else "lm_head"

    @cached_property
    def projections(self) -> dict[str, tuple[int, ...]]:
        """The matrices that schemes quantize. Experts are stacked: [experts, N, K]."""
        q, k, v = self.heads.widths
        shapes: dict[str, tuple[int, ...]] = {}
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            attention = {"q": (q, self.width), "k": (k, self.width), "v": (v, self.width), "o": (self.width, q)}
            shapes |= {f"{layer}.self_attn.{name}_proj": shape for name, shape in attention.items()}
            mlp, stack, inner = f"{layer}.mlp", list[int](), self.mlp_width
            if self.experts and index in self.experts.layers:
                mlp, stack, inner = f"{mlp}.experts", [self.experts.count], self.experts.width
            shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = (*stack, inner, self.width)
            shapes[f"{mlp}.down_proj"] = (*stack, self.width, inner)
        return shapes

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight. A tied head is the embedding, and has no entry of its own."""
        shapes = {EMBEDDING: (self.vocabulary, self.width), **self.projections}
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            shapes[f"{layer}.input_layernorm"] = shapes[f"{layer}.post_attention_layernorm"] = (self.width,)
            if self.qk_norm:
                shapes[f"{layer}.self_attn.q_norm"] = shapes[f"{layer}.self_attn.k_norm"] = (self.heads.size,)
            if self.experts and index in self.experts.layers:
                shapes[f"{layer}.mlp.gate"] = (self.experts.count, self.width)
        shapes |= {FINAL_NORM: (self.width,), self.head: (self.vocabulary, self.width)}
        biases = {f"{name}.bias": shape[:1] for name, shape in self.projections.items() if self.has_bias(name)}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | biases

    @cached_property
    def gemms(self) -> list[tuple[str, ...]]:
        """The matrices of each GEMM."""
        gemms: list[tuple[str, ...]] = []
        for name in self.projections:
            if name.endswith(("k_proj", "v_proj", "up_proj")):
                gemms[-1] += (name,)
            else:
                gemms.append((name,))
        routers = [(name.removesuffix(".weight"),) for name in self.shapes if name.endswith(".mlp.gate.weight")]
        return [*gemms, *routers, (self.head,)]

    @cached_property
    def norms(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.shapes if name.endswith("norm.weight")]

    def trained_shapes(self, lora_rank: int) -> dict[str, tuple[int, ...]]:
        """Every weight, or with a rank the two factors of each projection."""
        if not lora_rank:
            return self.shapes
        return {
            factor: (*stack, *shape)
            for name, (*stack, n, k) in self.projections.items()
            for factor, shape in zip(adapter_names(name), ((lora_rank, k), (n, lora_rank)), strict=True)
        }

    def has_bias(self, name: str) -> bool:
        return name.rpartition(".")[2] in self.biased

    def check_tokens(self, ids: list[int], more: int = 0) -> None:
        """Refuse a sequence that the model cannot run, or could not once `more` tokens follow it."""
        if not ids:
            raise QarlError("a prompt has no tokens. Give it at least one.")
        if len(ids) + more > self.positions:
            raise QarlError(
                f"{len(ids)} tokens and {more} new ones exceed the model's {self.positions} positions. Use fewer."
            )
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise QarlError(f"token ids must be from 0 to {self.vocabulary - 1}. Use the model's own tokenizer.")
