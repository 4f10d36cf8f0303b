"""A LoRA run's adapters, as the peft library stores them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.export.checkpoint import CheckpointModel
from qarl.model import hub, multimodal
from qarl.model.adapter_config import ADAPTER_CONFIG
from qarl.model.brought_settings import is_adapter
from qarl.model.files import local_path, write_json
from qarl.model.folder import ModelFolder
from qarl.model.layouts import stacked_with, stored_name
from qarl.model.saving import write_tensors
from qarl.run.identity import Identity
from qarl.run.origin import COMMIT, first_model

Factors = tuple[Tensor, Tensor]
"""A and B."""


def write_adapter(out: Path, source: CheckpointModel, run: Identity) -> None:
    dense, experts = _dense_modules(source), _expert_modules(source)
    # The run's own model/ holds only the text model, so only the base can tell what surrounds it.
    is_multimodal = multimodal.may_be_within(source.config.model_type) and first_model(run, False).is_multimodal
    tensors = {}
    for name, (a, b) in (dense | experts).items():
        module = multimodal.name_in_whole(name) if is_multimodal else name
        tensors[f"base_model.model.{module}.lora_A.weight"] = a.contiguous()
        tensors[f"base_model.model.{module}.lora_B.weight"] = b.contiguous()

    rank = run.settings["lora_rank"]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base_model(run),
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({module.rpartition(".")[2] for module in dense}),
    }
    if is_multimodal:
        config["exclude_modules"] = multimodal.OTHER_PARTS.pattern
    other_ranks = {module.rpartition(".")[2]: len(a) for module, (a, _) in dense.items() if len(a) != rank}
    if experts:
        config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        other_ranks[r".*\.gate_up_proj"] = 2 * rank
    if other_ranks:
        config["rank_pattern"] = config["alpha_pattern"] = other_ranks
    write_tensors(out / "adapter_model.safetensors", tensors)
    write_json(out / ADAPTER_CONFIG, config)
    source.save_tokenizer(out)


def _base_model(run: Identity) -> dict[str, str]:
    """The run's --model in the form that peft takes: a model folder, or a hub name with its revision apart."""
    model = run.settings["model"]
    if is_adapter(model):
        raise QarlError(
            f"the run began from the adapter {model}, and peft cannot stack another on it. Use --format hf."
        )
    if path := local_path(model):
        is_run = (path / "config.toml").exists()
        return {"base_model_name_or_path": str(ModelFolder(model).path) if is_run else model}
    commit = run.fingerprints.get(COMMIT)
    if not commit:
        return {"base_model_name_or_path": model}
    name, _ = hub.split_revision(model)
    return {"base_model_name_or_path": name, "revision": commit}


def _dense_modules(source: CheckpointModel) -> dict[str, Factors]:
    modules = {}
    for name, shape in source.config.projections.items():
        module = _name_in_transformers(source, name).removesuffix(".weight")
        if len(shape) == 2 and module not in modules:
            # Where transformers holds several of our matrices as one, their adapters are one of their ranks' sum.
            stacked = stacked_with(f"{name}.weight", source.config.layouts.in_memory)
            each_a, each_b = zip(*map(source.factors, stacked), strict=True)
            modules[module] = torch.cat(each_a), torch.block_diag(*each_b)
    return modules


def _expert_modules(source: CheckpointModel) -> dict[str, Factors]:
    modules = {}
    for name in source.config.projections:
        if not name.endswith(".experts.down_proj"):
            continue
        experts = name.removesuffix(".down_proj")
        gate_a, gate_b = source.factors(f"{experts}.gate_proj")
        up_a, up_b = source.factors(f"{experts}.up_proj")
        # transformers holds gate and up as one matrix. Their two adapters are one of twice the rank.
        gate_up_a = torch.cat([gate_a, up_a], dim=1)
        gate_up_b = torch.stack([torch.block_diag(gate, up) for gate, up in zip(gate_b, up_b, strict=True)])
        # peft wraps the module once for each parameter, the first one innermost.
        module = _name_in_transformers(source, name).removesuffix(".down_proj")
        modules[f"{module}.base_layer"] = _flatten_experts(gate_up_a, gate_up_b)
        modules[module] = _flatten_experts(*source.factors(name))
    return modules


def _name_in_transformers(source: CheckpointModel, projection: str) -> str:
    return stored_name(f"{projection}.weight", source.config.layouts.in_memory)


def _flatten_experts(a: Tensor, b: Tensor) -> Factors:
    """From [experts, rank, K] and [experts, N, rank] to [experts × rank, K] and [N, rank × experts]."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
