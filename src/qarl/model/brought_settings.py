"""The settings that a model brings: an export's prompts, and a quantized checkpoint's scheme and cache."""

import os
from pathlib import Path
from typing import Any

from qarl.errors import QarlError
from qarl.model import hub
from qarl.model.adapter_config import ADAPTER_CONFIG
from qarl.model.files import local_path, read_json
from qarl.settings import only

PROMPTS_FILE = "qarl_prompts.json"
PROMPT_SETTINGS = ("system_prompt", "prompt_template", "chat_template_args")
"""All that is ever taken from the file. A model may come from anyone, so it gets no say in rewards, data or paths."""
CACHE_KEY = "qarl_kv_cache"
"""Where a quantized export's config.json names the cache that it was trained with."""


def stored_prompts(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Those of a model folder or a hub model. Empty if it has none."""
    return only(_read(_find_folder(model), PROMPTS_FILE), PROMPT_SETTINGS)


def stored_quantization(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings with which a quantized checkpoint, or an adapter's base, keeps its codes. Empty for other models."""
    folder = _find_folder(model)
    if _has(folder, ADAPTER_CONFIG) or _read(folder, "config.json").get("quantization_config"):
        # This imports torch, which takes seconds.
        from qarl.model.folder import ModelFolder

        opened = ModelFolder(os.fspath(model))
        if opened.quantization:
            return opened.quantization | {"kv_cache": opened.raw_config.get(CACHE_KEY, "bf16")}
    return {}


def is_adapter(model: str) -> bool:
    return _has(_find_folder(model), ADAPTER_CONFIG)


def _has(folder: Path | None, file: str) -> bool:
    return folder is not None and os.path.isfile(folder / file)  # noqa: PTH113


def _read(folder: Path | None, file: str) -> dict[str, Any]:
    return read_json(folder / file) if folder and _has(folder, file) else {}


def _find_folder(model: str | os.PathLike[str]) -> Path | None:
    name = os.fspath(model)
    try:
        return local_path(name) or hub.download(name)
    except QarlError:
        return None  # Opening the model reports this, once the settings have been checked.
