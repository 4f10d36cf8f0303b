"""The adapter_config.json of a PEFT LoRA adapter."""

import math
from pathlib import Path
from typing import Any, Literal, Self

import regex
from pydantic import BaseModel, Field, ValidationError

from qarl.errors import QarlError
from qarl.model.files import local_path, read_json

ADAPTER_CONFIG = "adapter_config.json"
# These have no bearing on the merged weights. Which layers are adapted is told by the tensors.
_IRRELEVANT = {
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "target_modules",
}
_PATTERN_SECONDS = 1.0


class AdapterConfig(BaseModel):
    """Any other key must be switched off."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str = Field(min_length=1)
    revision: str | None = None
    task_type: Literal["CAUSAL_LM"] | None = None
    r: int = Field(8, gt=0)
    lora_alpha: float = 8
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    target_parameters: list[str] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    """The other ways, such as PiSSA, change the base model too."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        raw = read_json(folder / ADAPTER_CONFIG)
        try:
            config = cls.model_validate(raw)
        except ValidationError as failure:
            key = str(failure.errors()[0]["loc"][0])
            raise _unsupported(key, raw.get(key)) from None
        for key, value in raw.items():
            if value and key not in cls.model_fields and key not in _IRRELEVANT:
                raise _unsupported(key, value)
        return config

    @property
    def base_model(self) -> str:
        name = self.base_model_name_or_path
        return f"{name}@{self.revision}" if self.revision and not local_path(name) else name

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """What `B @ A` is multiplied by."""
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """As in peft, a key is a regular expression for the last parts of a module's name."""
    for pattern, value in (patterns or {}).items():
        try:
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_PATTERN_SECONDS):
                return value
        except (regex.error, TimeoutError):
            raise _unsupported("a key of rank_pattern or alpha_pattern", pattern) from None
    return default


def _unsupported(key: str, value: Any) -> QarlError:
    return QarlError(
        f"{ADAPTER_CONFIG} sets {key} to {value!r:.80}, and qarl reads only plain LoRA on a named base model. "
        "Merge the adapter with peft's `merge_and_unload`, and save the result."
    )
