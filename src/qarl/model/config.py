"""A model as a list of layer specs, and the names and shapes of all its weights."""

import math
import re
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from qarl.errors import QarlError
from qarl.model.layouts import Layouts
from qarl.model.specs import GemmSpec, LayerSpec, MoeSpec, Shape, require_positive
from qarl.quant.formats import Format

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
LM_HEAD = "lm_head"


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


def block_of(name: str) -> str:
    """The block that a weight belongs to: its layer, the embedding, or all that follows the layers.

    A backward completes the gradients one block at a time.
    """
    if layer := re.match(r"model\.layers\.\d+", name):
        return layer[0]
    return EMBEDDING if name.startswith(EMBEDDING) else FINAL_NORM


def adapter_names(name: str) -> tuple[str, str]:
    """The names of a projection's LoRA factors, A and B."""
    projection = name.removesuffix(".weight")
    return f"{projection}.lora_A.weight", f"{projection}.lora_B.weight"


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    layers: tuple[LayerSpec, ...]
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    """What each mixer's and MLP's output is multiplied by, before it is added to the residual stream."""
    logits_divisor: float = 1.0
    norm_offset: float = 0.0
    """Each of `norms` multiplies by this plus its weight."""
    layouts: Layouts = field(default_factory=Layouts, compare=False)
    stored_bytes: int = field(default=2, compare=False)
    """The size of one weight in the checkpoint, going by the dtype in config.json."""

    def __post_init__(self) -> None:
        require_positive(
            num_hidden_layers=len(self.layers),
            max_position_embeddings=self.max_positions,
            rms_norm_eps=self.rms_norm_eps,
            embedding_multiplier=self.embedding_multiplier,
            residual_multiplier=self.residual_multiplier,
            logits_scaling=self.logits_divisor,
        )
        if any(min(shape) <= 0 for shape in self.shapes.values()):
            raise ValueError("every size must be positive.")

    @property
    def head(self) -> str:
        """The name of the matrix that gives the logits."""
        return EMBEDDING if self.tie_word_embeddings else LM_HEAD

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MoeSpec) for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer carries a state from token to token, in place of keys and values."""
        return any(layer.mixer.is_recurrent for layer in self.layers)

    @property
    def bytes_per_state(self) -> int:
        """The size of one sequence's state in all recurrent layers."""
        return sum(layer.mixer.bytes_per_state for layer in self.layers)

    def bytes_per_page(self, cache_format: Format) -> int:
        """The size of one page of keys and values in all attention layers."""
        return sum(layer.mixer.bytes_per_page(cache_format) for layer in self.layers)

    @cached_property
    def gemms(self) -> list[GemmSpec]:
        """Every GEMM, in the order of the forward. The head is the last."""
        gemms = []
        for index, layer in enumerate(self.layers):
            gemms += layer.gemms(layer_name(index), self.hidden_size)
        head = GemmSpec({self.head: (self.vocab_size, self.hidden_size)}, is_projection=False)
        return [*gemms, head]

    @cached_property
    def norms(self) -> list[str]:
        names: list[str] = []
        for index, layer in enumerate(self.layers):
            names += layer.norms(layer_name(index), self.hidden_size)
        return [*names, FINAL_NORM]

    @cached_property
    def small_weights(self) -> list[str]:
        """The full names of the weights that belong to no GEMM and are not the embedding."""
        names = [f"{norm}.weight" for norm in self.norms]
        for index, layer in enumerate(self.layers):
            names += layer.mixer.small_weights(layer_name(index))
        return names

    @cached_property
    def projections(self) -> dict[str, Shape]:
        """The matrices that --scheme quantizes and that LoRA adapts."""
        shapes: dict[str, Shape] = {}
        for gemm in self.gemms:
            if gemm.is_projection:
                shapes |= gemm.shapes
        return shapes

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Every weight. A tied head is the embedding, and has no entry of its own.

        Keep the order: a run's fingerprint of its model, and the last bits of the gradient norm, depend on it.
        """
        modules: dict[str, Shape] = {EMBEDDING: (self.vocab_size, self.hidden_size), **self.projections}
        for index, layer in enumerate(self.layers):
            modules |= layer.norms(layer_name(index), self.hidden_size)
            # Of these only routers and small gates are new, since the projections have their places already.
            for gemm in layer.gemms(layer_name(index), self.hidden_size):
                modules |= gemm.shapes
        modules[FINAL_NORM] = (self.hidden_size,)
        modules[self.head] = (self.vocab_size, self.hidden_size)

        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        for gemm in self.gemms:
            if gemm.bias:
                for name, (num_outputs, _) in gemm.shapes.items():
                    shapes[f"{name}.bias"] = (num_outputs,)
        for index, layer in enumerate(self.layers):
            shapes |= layer.mixer.small_weights(layer_name(index))
        return shapes

    @cached_property
    def num_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def trained_shapes(self, lora_rank: int) -> dict[str, Shape]:
        """Every weight, or with a LoRA rank the two factors of each projection."""
        if not lora_rank:
            return self.shapes
        shapes: dict[str, Shape] = {}
        for name, (*experts, num_outputs, num_inputs) in self.projections.items():
            a, b = adapter_names(name)
            shapes[a] = (*experts, lora_rank, num_inputs)
            shapes[b] = (*experts, num_outputs, lora_rank)
        return shapes

    def difference_from(self, other: "ModelConfig") -> str | None:
        """The first thing in which this model differs from another, as in "hidden_size 96 and not 128"."""
        return _difference("config", self, other)

    def check_tokens(self, ids: list[int], more: int = 0) -> None:
        """Refuse a sequence that the model cannot run, or could not once `more` tokens follow it."""
        if not ids:
            raise QarlError("a prompt has no tokens. Give it at least one.")
        if len(ids) + more > self.max_positions:
            raise QarlError(
                f"{len(ids)} tokens and {more} new ones exceed the model's {self.max_positions} positions. Use fewer."
            )
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            raise QarlError(f"token ids must be from 0 to {self.vocab_size - 1}. Use the model's own tokenizer.")


def _difference(name: str, ours: Any, theirs: Any) -> str | None:
    if ours == theirs:
        return None
    if isinstance(ours, tuple):
        if len(ours) != len(theirs):
            return f"{name} {len(ours)} and not {len(theirs)}"
        parts = [(name, *pair) for pair in zip(ours, theirs, strict=True)]
    elif is_dataclass(ours) and type(ours) is type(theirs):
        parts = [(each.name, getattr(ours, each.name), getattr(theirs, each.name)) for each in fields(ours)]
    else:
        return f"{name} {ours!s:.80} and not {theirs!s:.80}"
    return next(filter(None, (_difference(*part) for part in parts)))
