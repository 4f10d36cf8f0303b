"""The final answer inside a reference: a bare value, a list, a struct or a worked solution."""

import re
from typing import Any

from qarl.data.column_names import key
from qarl.data.rows import as_text, is_empty
from qarl.rewards.answers import boxes

_FIELDS = ("final_answer", "target", "answer", "ground_truth", "value", "text", "solution", "content")
_STATED = re.compile(r"\b(?:the (?:final |correct )?answer is\b:?|final answer:|^answer:)", re.IGNORECASE)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def read_reference(value: Any) -> str:
    """Its final answer, or "". A struct with no field that is known to hold an answer comes out as JSON."""
    if is_empty(value):
        return ""
    if isinstance(value, list):
        answers = list(filter(None, map(read_reference, value)))
        return answers[0] if len(set(answers)) == 1 and isinstance(value[0], str) else ", ".join(answers)
    if isinstance(value, dict):
        fields = {key(name): item for name, item in value.items()}
        return next((read_reference(fields[name]) for name in _FIELDS if name in fields), as_text(value))
    text = as_text(value)
    marked = marked_answer(text)
    return _without_delimiters(text if marked is None else marked)


def marked_answer(text: str) -> str | None:
    """What a worked solution marks as its answer, or None if it marks nothing."""
    _, hashes, tail = text.rpartition("####")
    tail = tail.strip()
    # Anywhere but before the last line, #### is a Markdown heading.
    if hashes and "\n" not in tail and not boxes(tail)[0]:
        return tail.replace(",", "") if _GROUPED.fullmatch(tail) else tail
    if boxed := boxes(text)[0]:
        return boxed[-1].strip()
    if text.endswith("</answer>") and "<answer>" in text:
        return text.removesuffix("</answer>").rpartition("<answer>")[2].strip()
    *before, last = _STATED.split(text.rpartition("\n")[2])
    return last.strip().removesuffix(".") if before else None


def is_prose(answer: str) -> bool:
    """Whether this reads as a worked solution, which no response's final answer would equal."""
    return len(re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", answer[:2000])) > 12


def _without_delimiters(text: str) -> str:
    """`$69$,$84$` is `69, 84`. Prices such as `$5` and `\\$5` keep their sign."""
    inner = text.removesuffix(".")
    if len(inner) > 2 and inner.startswith("$") and inner.endswith("$"):
        return re.sub(r"(?<!\\)\$", "", re.sub(r"(?<!\\)\$?, ?\$", ", ", inner)).strip()
    if inner[:2] + inner[-2:] in (r"\(\)", r"\[\]") and inner.count(inner[:2]) == 1:
        return inner[2:-2].strip()
    return text
