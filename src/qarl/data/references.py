"""The final answer inside a reference: a bare value, a list, a struct or a worked solution."""

import re
from typing import Any

from qarl.data.column_names import key
from qarl.data.new_readings import note_new_reading
from qarl.data.rows import as_text, is_empty
from qarl.rewards.latex import last_box

_FIELDS = ("final_answer", "target", "answer", "ground_truth", "value", "text", "solution", "content")
"""The fields of a struct that hold its answer, the best first."""
_ANSWER_PHRASE = re.compile(r"\b(?:the (?:final |correct )?answer is\b:?|final answer:|^answer:)", re.IGNORECASE)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?!\S)")
_MOST_WORDS_IN_AN_ANSWER = 12


def read_reference(value: Any) -> str:
    """Its final answer, or "".

    A struct with no field that is known to hold an answer comes out as JSON.
    """
    if is_empty(value):
        return ""
    if isinstance(value, list):
        parts = list(filter(None, map(read_reference, value)))
        is_repeated = len(set(parts)) == 1 and isinstance(value[0], str)
        return parts[0] if is_repeated else ", ".join(parts)
    if isinstance(value, dict):
        field = answer_field(value)
        if field is None:
            return as_text(value)
        if field == "text" and isinstance(value[field], list) and len(set(map(as_text, value[field]))) > 1:
            note_new_reading("Of the answers that several people gave, as in SQuAD, the first now counts.")
            return read_reference(value[field][0])
        return read_reference(value[field])
    text = as_text(value)
    marked = marked_answer(text)
    return _without_delimiters(text if marked is None else marked)


def answer_field(struct: dict[str, Any]) -> str | None:
    names = {key(name): name for name in struct}
    for usual in _FIELDS:
        if usual in names:
            return names[usual]
    return None


def marked_answer(text: str) -> str | None:
    """What a worked solution marks as its answer, or None if it marks nothing."""
    _, hashes, tail = text.rpartition("####")
    tail = tail.strip()
    # Anywhere but before the last line, #### is a Markdown heading.
    if hashes and "\n" not in tail and last_box(tail) is None:
        return tail.replace(",", "") if _THOUSANDS.fullmatch(tail) else tail
    if (boxed := last_box(text)) is not None:
        return boxed
    if text.endswith("</answer>") and "<answer>" in text:
        _, _, tagged = text.removesuffix("</answer>").rpartition("<answer>")
        return tagged.strip()
    _, _, last_line = text.rpartition("\n")
    *before, stated = _ANSWER_PHRASE.split(last_line)
    return stated.strip().removesuffix(".") if before else None


def is_prose(answer: str) -> bool:
    """Whether this reads as a worked solution, which no response's final answer would equal."""
    return len(_WORD.findall(answer[:2000])) > _MOST_WORDS_IN_AN_ANSWER


def _without_delimiters(text: str) -> str:
    """`$69$,$84$` is `69, 84`. Prices such as `$5` and `\\$5` keep their sign."""
    inner = text.removesuffix(".")
    if len(inner) > 2 and inner.startswith("$") and inner.endswith("$"):
        joined = re.sub(r"(?<!\\)\$?, ?\$", ", ", inner)
        return re.sub(r"(?<!\\)\$", "", joined).strip()
    opening, closing = inner[:2], inner[-2:]
    if opening + closing in (r"\(\)", r"\[\]") and inner.count(opening) == 1:
        return inner[2:-2].strip()
    return text
