"""Find the columns that are in neither the prompt nor the answer, so that none is dropped without a word."""

import logging
from collections.abc import Sequence
from typing import Any

from qarl.data.column_names import is_answer_name, key
from qarl.data.rows import MAX_COLUMNS, as_lines
from qarl.data.table import Table
from qarl.records import Prompt

log = logging.getLogger(__name__)

_LONG_TEXT = 60
"""In characters."""

_NOT_FOR_THE_PROMPT = {"extra_info", "reward_model", "rationale", "explanation", "reasoning"}
"""Like worked solutions, these are for a reward or would give the answer away."""


def unused_columns(table: Table, used: Sequence[str]) -> list[str]:
    """Where only a field of a struct is used, its other fields are given as `COLUMN.FIELD`."""
    used_keys = set(map(key, used))
    opened_keys = {key(name.partition(".")[0]) for name in used}
    unused = []
    for name in table.columns:
        if key(name) in opened_keys - used_keys:
            unused.extend(_fields(table, name))
        else:
            unused.append(name)
    return [name for name in unused if key(name) not in used_keys and table.has(name)]


def warn_of_unused_text(table: Table, unused: Sequence[str], prompts: Sequence[Prompt]) -> None:
    prompt_texts = list(map(_whole_text, prompts))
    left_out = []
    for name in unused:
        if any(is_answer_name(part) or key(part) in _NOT_FOR_THE_PROMPT for part in name.split(".")):
            continue
        if any(map(_is_long_and_missing, table.column(name), prompt_texts)):
            left_out.append(name)
    if left_out:
        log.warning(
            "%s: long text is left out of the prompt: %.300s. If a problem needs it, "
            "give --prompt-column all the columns of the prompt, in order.",
            table.label,
            ", ".join(left_out),
        )


def _fields(table: Table, name: str) -> list[str]:
    fields: dict[str, Any] = {}
    for cell in table.column(name):
        if isinstance(cell, dict):
            fields.update(cell)
    return [f"{name}.{field}" for field in list(fields)[:MAX_COLUMNS]]


def _whole_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in prompt)


def _is_long_and_missing(cell: Any, prompt: str) -> bool:
    text = as_lines(cell)
    has_lines = isinstance(cell, str) and "\n" in text
    is_long = len(text) >= _LONG_TEXT and len(text.split(maxsplit=1)) > 1  # Not a URL or a hash
    return (is_long or has_lines) and text not in prompt
