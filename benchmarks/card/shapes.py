"""The sizes of what is measured, and random weights and caches of those sizes."""

import json
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qarl.kernels.cache import codes_and_scales
from qarl.kernels.heads import AttentionHeads
from qarl.model.folder import ModelFolder
from qarl.quant.formats import INT8

_CONFIGS = json.loads((Path(__file__).parents[1] / "paper_models.json").read_text())
_TINY_CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_TINY_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Model:
    name: str
    hub_name: str
    sampled_layers: int
    trained_layers: int
    """As many as one card of 80 GB can train with AdamW."""


QWEN3_8B = Model("Qwen3-8B", "Qwen/Qwen3-8B-Base", sampled_layers=36, trained_layers=6)
MODELS = (
    QWEN3_8B,
    Model("Qwen2.5-1.5B", "Qwen/Qwen2.5-Math-1.5B", sampled_layers=28, trained_layers=28),
    Model("Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B-Base", sampled_layers=8, trained_layers=2),
)


@dataclass(frozen=True)
class Sizes:
    dry_run: bool
    batches: tuple[int, int, int]
    contexts: tuple[int, int]
    group_size: int
    """The responses to one prompt, in a training step."""
    forward_tokens: int
    """The most tokens in a prefill or a micro-batch."""
    warm_up_steps: int
    timed_steps: int

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.dry_run else "cuda")

    def config(self, model: Model, num_layers: int) -> dict[str, Any]:
        """The contents of config.json."""
        config = _CONFIGS[model.hub_name] | {"max_position_embeddings": 2 * self.contexts[-1]}
        if not self.dry_run:
            return config | {"num_hidden_layers": num_layers}
        experts = _TINY_EXPERTS if "num_experts" in config else {}
        return config | _TINY_CONFIG | experts | {"num_hidden_layers": 1}


REAL = Sizes(
    dry_run=False,
    batches=(1, 64, 256),
    contexts=(512, 4096),
    group_size=8,
    forward_tokens=8192,
    warm_up_steps=16,
    timed_steps=32,
)
TINY = Sizes(
    dry_run=True,
    batches=(1, 2, 3),
    contexts=(4, 5),
    group_size=2,
    forward_tokens=32,
    warm_up_steps=0,
    timed_steps=1,
)


class RandomFolder(ModelFolder):
    """A config.json alone. Each weight is made on the device, and is the same every time."""

    def __init__(self, raw_config: dict[str, Any], device: torch.device) -> None:
        self._directory = tempfile.TemporaryDirectory()
        Path(self._directory.name, "config.json").write_text(json.dumps(raw_config))
        super().__init__(self._directory.name)
        self._device = device

    def value(self, name: str) -> Tensor:
        weight = torch.empty(self.config.shapes[name], dtype=torch.bfloat16, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return weight.normal_(mean, 0.02, generator=generator)


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (count, length), generator=generator).tolist()


def fill_cache(cache: Tensor, heads: AttentionHeads) -> Tensor:
    """Random keys and values, in place of a prefill."""
    if heads.cache_format is not INT8:
        return cache.normal_()
    codes, scales = codes_and_scales(cache)
    codes.random_(-127, 128)
    scales.fill_(1 / 64)
    return cache
