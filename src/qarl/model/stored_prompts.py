"""The prompt settings that an export carries, so that it is prompted as it was trained."""

import os
from typing import Any

from qarl.errors import QarlError
from qarl.model import hub
from qarl.model.files import local_path, read_json
from qarl.settings import only

PROMPTS_FILE = "qarl_prompts.json"
PROMPT_SETTINGS = ("system_prompt", "prompt_template", "chat_template_args")
"""All that is ever taken from the file. A model may come from anyone, so it gets no say in rewards, data or paths."""


def stored_prompts(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Those of a model folder or a hub model. Empty if it has none."""
    name = os.fspath(model)
    try:
        folder = local_path(name) or hub.download(name)
    except QarlError:
        return {}  # Opening the model reports this, once the settings have been checked.
    if not os.path.isfile(folder / PROMPTS_FILE):  # noqa: PTH113
        return {}
    stored = read_json(folder / PROMPTS_FILE)
    return only(stored, PROMPT_SETTINGS)
