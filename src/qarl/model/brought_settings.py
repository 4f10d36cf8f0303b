"""The settings that a model brings: an export's prompts, and a quantized checkpoint's scheme."""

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


def stored_prompts(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Those of a model folder or a hub model. Empty if it has none."""
    folder = _find(model)
    if folder is None or not os.path.isfile(folder / PROMPTS_FILE):  # noqa: PTH113
        return {}
    return only(read_json(folder / PROMPTS_FILE), PROMPT_SETTINGS)


def stored_quantization(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings with which a quantized checkpoint, or an adapter's base, keeps its codes. Empty for other models."""
    folder = _find(model)
    if folder is None:
        return {}
    is_adapter = os.path.isfile(folder / ADAPTER_CONFIG)  # noqa: PTH113
    has_config = os.path.isfile(folder / "config.json")  # noqa: PTH113
    if is_adapter or (has_config and read_json(folder / "config.json").get("quantization_config")):
        # This imports torch, which takes seconds.
        from qarl.model.folder import ModelFolder

        return ModelFolder(os.fspath(model)).quantization
    return {}


def _find(model: str | os.PathLike[str]) -> Path | None:
    name = os.fspath(model)
    try:
        return local_path(name) or hub.download(name)
    except QarlError:
        return None  # Opening the model reports this, once the settings have been checked.
