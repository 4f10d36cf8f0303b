"""How an export tells people and qarl which prompts its model was trained with."""

import json
import re
from pathlib import Path
from typing import Any

from qarl.model.brought_settings import PROMPTS_FILE
from qarl.model.files import write_json

_INTRODUCTION = f"""# Prompts

This model was trained with the prompt settings below, and does best with them. qarl reads them from `{PROMPTS_FILE}`.
In transformers, vLLM and other tools, apply them yourself."""

_SECTIONS = {
    "system_prompt": "## System prompt",
    "prompt_template": "## Prompt template\n\nEach question takes the place of `{prompt}`.",
    "chat_template_args": "## Arguments of the chat template",
}


def write_card(out: Path, prompts: dict[str, Any]) -> None:
    """Write the model card and the file that qarl reads, if any prompt setting is set."""
    # An empty system prompt is a setting too: it replaces the data's or the template's own.
    chosen = {name: value for name, value in prompts.items() if value not in (None, {})}
    if not chosen:
        return
    paragraphs = [_INTRODUCTION]
    for name, value in chosen.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        paragraphs += [_SECTIONS[name], _code_block(text)]
    (out / "README.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8", errors="backslashreplace")
    write_json(out / PROMPTS_FILE, chosen)


def _code_block(text: str) -> str:
    """The fence is longer than any run of backticks in the text, so nothing in it is read as Markdown or HTML."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"
