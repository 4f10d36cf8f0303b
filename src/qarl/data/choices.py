"""Multiple-choice rows become a prompt with lettered options, and a letter as the answer."""

import logging
import re
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from qarl.data.column_names import OPTIONS, key
from qarl.data.columns import Table
from qarl.data.rows import as_text, is_empty, unpack
from qarl.errors import QarlError

log = logging.getLogger(__name__)

_LABELLED = re.compile(r"\(?([A-Za-z]) ?(?:[):]|\.(?=\s))\s*(.*)", re.DOTALL)


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]
    """The set's own labels, if it has any."""


def find_options(table: Table) -> tuple[list[str], list[Options | None]]:
    """The columns that hold options, and each row's options."""
    for name in table.called(OPTIONS):
        options = [_options(unpack(value)) for value in table.column(name)]
        if any(options):
            return [name], options
    keys = {key(name): name for name in table.columns}
    for prefix in ("", "option_", "choice_", "answer_", "option", "choice", "op"):
        for labels in (LETTERS.lower(), "123456789") if prefix else (LETTERS.lower(),):
            count = next((index for index, label in enumerate(labels) if prefix + label not in keys), len(labels))
            # Bare columns named a, b and c are as likely to be a problem's numbers.
            if count >= (2 if prefix.startswith(("op", "choice")) else 3) and (prefix or _has_letter_column(table)):
                columns = [keys[prefix + label] for label in labels[:count]]
                cells = zip(*map(table.column, columns), strict=True)
                return columns, [_options(dict(zip(labels.upper(), row, strict=False))) for row in cells]
    return [], [None] * len(table.rows)


def _has_letter_column(table: Table) -> bool:
    columns = ([as_text(value) for value in table.column(name) if not is_empty(value)] for name in table.columns)
    return any(column and all(re.fullmatch(r"\(?[A-Ja-j][).]?", text) for text in column) for column in columns)


def _options(value: Any) -> Options | None:
    labels: Any = []
    if isinstance(value, str):
        # Options written out in one cell: "A) 1, B) 2", or one on each line.
        parts = re.split(r"(?:^|(?<=\s))\(?([A-Ja-j]) ?(?:\)|[.:](?=\s))", value)
        labels, value = parts[1::2], [part.strip().rstrip(",; ") for part in parts[2::2]]
        if "".join(labels).upper() != LETTERS[: len(labels)]:
            return None
    elif isinstance(value, dict) and isinstance(value.get("text"), list):
        labels, value = value.get("label") or [], value["text"]
    elif isinstance(value, dict) and all(len(label) == 1 for label in value):
        labels = sorted(label for label in value if not is_empty(value[label]))
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels, value = [item["label"] for item in value if "label" in item], [item["text"] for item in value]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        return None
    texts = [as_text(item) for item in value]
    matches = list(filter(None, map(_LABELLED.fullmatch, texts)))
    if "".join(match[1] for match in matches).upper() == LETTERS[: len(texts)]:
        texts = [match[2] for match in matches]
    return Options(texts, list(map(as_text, labels)) if isinstance(labels, list) and len(labels) == len(texts) else [])


def with_options(text: str, options: Options) -> str:
    """The question followed by its lettered options, unless it lists them already."""
    lettered = list(zip(LETTERS, options.texts, strict=False))
    if all(any(f"{letter}{mark} {option}" in text for mark in ".):") for letter, option in lettered):
        return text
    return "\n".join([text, *(f"{letter}. {option}" for letter, option in lettered)])


def as_letters(table: Table, options: list[Options | None], raw: list[Any], answers: list[str]) -> list[str]:
    """Each answer as its option's letter. One reading must fit every row, since a 1 may be a position or a text."""
    cases = {index: (each, answers[index]) for index, each in enumerate(options) if each and answers[index]}
    typed = all(isinstance(raw[index], int | float) for index in cases)
    readings = [_by_label, *((_from_zero, _by_text) if typed else (_by_text, _from_zero)), _from_one]
    positions = {read: {index: read(*case) for index, case in cases.items()} for read in readings}
    misses = {read: [index for index, at in found.items() if at is None] for read, found in positions.items()}
    best = min(readings, key=lambda read: len(misses[read]))
    if misses[best]:
        first = misses[best][0]
        raise QarlError(
            f"{table.rows[first].place}: the answer {answers[first]:.60} names none of the row's options. "
            "Give the right option's letter."
        )
    rivals = [read for read in readings if not misses[read] and positions[read] != positions[best]]
    if rivals and best is not _by_label:
        log.warning(
            "%s: each answer is read as %s, but could be %s. Give letters to be sure.",
            *(table.label, _MEANINGS[best], _MEANINGS[rivals[0]]),
        )
    return [
        answer if (at := positions[best].get(index)) is None else LETTERS[at] for index, answer in enumerate(answers)
    ]


def _by_label(options: Options, answer: str) -> int | None:
    label = (match[1] if (match := _LABELLED.fullmatch(answer)) else answer.rstrip(".")).upper()
    for labels in ([label.upper() for label in options.labels], list(LETTERS[: len(options.texts)])):
        if label in labels:
            return labels.index(label)
    return None


def _by_text(options: Options, answer: str) -> int | None:
    for texts, wanted in (
        (options.texts, answer),
        ([text.casefold().strip("$.") for text in options.texts], answer.casefold().strip("$.")),
    ):
        if wanted in texts:
            return texts.index(wanted)
    return None


def _from_zero(options: Options, answer: str) -> int | None:
    return next((index for index in range(len(options.texts)) if answer == str(index)), None)


def _from_one(options: Options, answer: str) -> int | None:
    return next((index for index in range(len(options.texts)) if answer == str(index + 1)), None)


_MEANINGS = {_by_text: "an option's text", _from_zero: "a position from 0", _from_one: "a position from 1"}
