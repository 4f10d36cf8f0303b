"""Chat messages, from the forms that data sets store them in."""

from collections.abc import Callable
from typing import Any

from qarl.data.rows import as_text, is_empty, unpack
from qarl.errors import QarlError
from qarl.records import Message, Prompt

_ROLES = {"human": "user", "gpt": "assistant"}


def read_prompt(place: str, value: Any) -> Prompt:
    """A cell as text or as messages."""
    if is_empty(value):
        return ""
    if isinstance(value, str):
        unpacked = unpack(value) if value.lstrip().startswith("[") else None
        if not (isinstance(unpacked, list) and unpacked and all(map(_is_message, unpacked))):
            return value
        value = unpacked
    if _is_message(value):
        value = [value]
    if not isinstance(value, list | dict):
        return as_text(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if not all(map(_is_message, value)):
        raise QarlError(
            f"{place}: a prompt is text or a list of messages with role and content, but this is {as_text(value):.80}. "
            "Name a field inside it with --prompt-column COLUMN.FIELD."
        )
    return [_message(place, item) for item in value]


def edit_question(prompt: Prompt, edit: Callable[[str], str]) -> Prompt:
    """Change the text of a prompt, or of its last user message."""
    if isinstance(prompt, str):
        return edit(prompt)
    last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=None)
    return [{**each, "content": edit(each["content"])} if index == last else each for index, each in enumerate(prompt)]


def question_of(prompt: Prompt) -> str:
    """The text of a prompt, or of its user messages."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in prompt if message["role"] not in ("system", "assistant"))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ({"role", "content"} <= item.keys() or {"from", "value"} <= item.keys())


def _message(place: str, item: dict[str, Any]) -> Message:
    role = as_text(item.get("role", item.get("from"))).lower()
    content = item.get("content", item.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise QarlError(f"{place}: a message holds something other than text. qarl trains on text only.")
        content = "".join(part["text"] for part in content)
    if not role:
        raise QarlError(f"{place}: a message has no role. Give it one: system, user or assistant.")
    rest = {name: value for name, value in item.items() if name not in ("role", "content", "from", "value")}
    message = {"role": _ROLES.get(role, role), "content": content if isinstance(content, str) else as_text(content)}
    # Parquet gives every message the fields of all the others, as nulls.
    return message | {name: value for name, value in rest.items() if value is not None}
