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
    if is_messages(value):
        items = [value] if isinstance(value, dict) else unpack(value)
        return [_message(place, item) for item in items]
    if isinstance(value, str):
        return value
    if not isinstance(value, list | dict):
        return as_text(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    raise QarlError(
        f"{place}: a prompt is text or a list of messages with role and content, but this is {as_text(value):.80}. "
        "Name a field inside it with --prompt-column COLUMN.FIELD."
    )


def is_messages(value: Any) -> bool:
    """Whether a cell is a message or a list of them, which a table spells out as text."""
    if isinstance(value, dict):
        return _is_message(value)
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = unpack(value)
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def edit_question(prompt: Prompt, edit: Callable[[str], str]) -> Prompt:
    """Change the text of a prompt, or of its last user message."""
    if isinstance(prompt, str):
        return edit(prompt)
    messages = list(prompt)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            messages[index] = message | {"content": edit(message["content"])}
            break
    return messages


def question_of(prompt: Prompt) -> str:
    """The text of a prompt, or of its user messages."""
    if isinstance(prompt, str):
        return prompt
    asked = [message for message in prompt if message["role"] not in ("system", "assistant")]
    return "\n".join(message["content"] for message in asked)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    has_content = "content" in item or "tool_calls" in item
    # The second pair is ShareGPT's.
    return ("role" in item and has_content) or {"from", "value"} <= item.keys()


def _message(place: str, item: dict[str, Any]) -> Message:
    role = as_text(item.get("role", item.get("from"))).lower()
    content = item.get("content", item.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise QarlError(f"{place}: a message holds something other than text. qarl trains on text only.")
        content = "".join(part["text"] for part in content)
    if not role:
        raise QarlError(f"{place}: a message has no role. Give it one: system, user or assistant.")
    if not isinstance(content, str):
        content = as_text(content)
    message = {"role": _ROLES.get(role, role), "content": content}
    for name, value in item.items():
        # Parquet gives every message the fields of all the others, as nulls.
        if name not in ("role", "content", "from", "value") and value is not None:
            message[name] = value
    return message
