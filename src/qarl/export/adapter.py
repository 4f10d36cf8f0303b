"""A LoRA run's adapters, as the peft library stores them."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qarl.export.checkpoint import CheckpointModel
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.layouts import pieces
from qarl.model.saving import write_tensors


def write_adapter(out: Path, source: CheckpointModel, base: str, rank: int) -> None:
    tensors = {
        f"base_model.model.{module}.lora_{side}.weight": factor.contiguous()
        for module, factors in _modules(source).items()
        for side, factor in zip("AB", factors, strict=True)
    }
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(ModelFolder(base).path) if (Path(base) / "config.toml").exists() else base,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in _dense(source.config)}),
    }
    if any(".experts" in name for name in tensors):
        doubled = {r".*\.gate_up_proj": 2 * rank}
        config |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        config |= {"rank_pattern": doubled, "alpha_pattern": doubled}
    write_tensors(out / "adapter_model.safetensors", tensors)
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    source.save_tokenizer(out)


def _dense(config: ModelConfig) -> list[str]:
    return [name for name, shape in config.projections.items() if len(shape) == 2]


def _modules(source: CheckpointModel) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B of each of peft's modules."""
    config, factors = source.config, source.factors
    modules = {name: factors(name) for name in _dense(config)}
    for name in config.projections:
        if name.endswith(".experts.down_proj"):
            (gate_a, gate_b), (up_a, up_b) = (factors(name.replace("down_", kind)) for kind in ("gate_", "up_"))
            # transformers holds gate and up as one matrix. Their two adapters are one of twice the rank.
            a = torch.cat([gate_a, up_a], dim=1)
            b = torch.stack([torch.block_diag(*pair) for pair in zip(gate_b, up_b, strict=True)])
            [piece] = pieces(f"{name}.weight", config.shapes, config.layouts.in_memory)
            experts = piece.stored.removesuffix(".down_proj")
            # peft wraps the module once for each parameter, the first one innermost.
            modules[f"{experts}.base_layer"] = _flattened(a, b)
            modules[experts] = _flattened(*factors(name))
    return modules


def _flattened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """From [experts, rank, K] and [experts, N, rank] to [experts × rank, K] and [N, rank × experts]."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
