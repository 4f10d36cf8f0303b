"""Writes settings.md from the code: `python docs/make_settings.py`."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from qarl.settings import flag
from qarl.training.settings import TrainSettings

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- Written by docs/make_settings.py. Change the field's docstring in the code, and run that script. -->

Every setting of `qarl train` is a flag (`--max-new-tokens 64`), a key of a [recipe](training.md#recipes)
(`max_new_tokens = 64`) and a keyword of `qarl.train` (`max_new_tokens=64`). A flag that takes a list may repeat, and a
switch is turned off as in `--no-memory-check`.

A [resumed run](runs.md#stopping-and-resuming) may change the settings marked †, and may be made longer. It must keep
the rest. `--data` is compared by content, so its files may move. `--eval-data held-out` changes that content, and so
cannot be added or dropped.
"""


def render() -> str:
    free = TrainSettings.fields().keys() - TrainSettings.fixed() - {"data"}
    lines = [INTRODUCTION]
    for title, fields in TrainSettings.sections().items():
        lines += [f"## {title}", "", "| flag | default | meaning |", "|---|---|---|"]
        for name, field in fields.items():
            lines.append(f"| `{flag(name)}`{' †' * (name in free)} | {_default(field)} | {_meaning(field)} |")
        lines.append("")
    return "\n".join(lines)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, bool):
        return "on" if value else "off"
    return " ".join(f"`{item}`" for item in _items(value))


def _items(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | dict) else [value]


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split()).replace("|", r"\|").replace("*", r"\*")
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return f"{text} One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else text


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
