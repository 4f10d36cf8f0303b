"""The answers of multiple-choice rows, as the letters of their options: `B`, or `AD` where two are right."""

import logging
import re
from collections.abc import Callable
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from qarl.data.new_readings import note_new_reading
from qarl.data.options import LABELLED, Options
from qarl.data.references import read_reference
from qarl.data.table import Table
from qarl.errors import QarlError

log = logging.getLogger(__name__)

_SEVERAL_LABELS = re.compile(r"\([A-Za-z]\)(?:(?:[ ,;&]|and)*\([A-Za-z]\))+")
_SEVERAL_RIGHT = "An answer that names several options is now their letters, such as AD."

Locate = Callable[[Options, str], int | None]
"""Gives the position of the option that an answer names, if it names one."""


class Reading(NamedTuple):
    """One way to understand a column of answers, tried on every row."""

    locate: Locate
    letters: list[str | None]
    """None where the answer names no option."""

    @property
    def num_misses(self) -> int:
        return self.letters.count(None)


def as_letters(
    table: Table,
    options: list[Options | None],
    cells: list[Any],
    answers: list[str],
) -> list[str]:
    """One reading must fit every row, since a 1 may be a position or a text.

    Rows without options keep their answer.
    """
    if not any(options):
        return answers
    readings = _readings(options, cells, answers, several=False)
    if all(reading.num_misses for reading in readings):
        readings = _readings(options, cells, answers, several=True)
        if not all(reading.num_misses for reading in readings):
            note_new_reading(_SEVERAL_RIGHT)
    best = min(readings, key=lambda reading: reading.num_misses)
    if best.num_misses:
        index = best.letters.index(None)
        raise QarlError(
            f"{table.rows[index].place}: the answer {answers[index]:.60} names none of the row's options. "
            "Give the right option's letter."
        )
    rivals = [reading for reading in readings if not reading.num_misses and reading.letters != best.letters]
    if rivals and best.locate is not _by_label:
        log.warning(
            "%s: each answer is read as %s, but could be %s. Give letters to be sure.",
            table.label,
            _MEANINGS[best.locate],
            _MEANINGS[rivals[0].locate],
        )
    return [letters or "" for letters in best.letters]


def _readings(
    options: list[Options | None],
    cells: list[Any],
    answers: list[str],
    several: bool,
) -> list[Reading]:
    """Every reading, the likeliest first.

    With `several`, an answer may name more than one option.
    """
    rows = list(zip(options, cells, answers, strict=True))
    order = [_by_label, _by_text, _from_zero, _from_one]
    if all(_is_numeric(cell, several) for choices, cell, answer in rows if choices and answer):
        order = [_by_label, _from_zero, _by_text, _from_one]
    readings = []
    for locate in order:
        letters: list[str | None] = []
        for choices, cell, answer in rows:
            if not choices or not answer:
                letters.append(answer)
                continue
            found = _letters(locate, choices, [answer])
            if several and not found:
                found = _letters(locate, choices, _parts(cell, answer))
            letters.append(found)
        readings.append(Reading(locate, letters))
    return readings


def _is_numeric(cell: Any, or_list: bool) -> bool:
    items = cell if or_list and isinstance(cell, list) else [cell]
    return all(isinstance(item, int | float) for item in items)


def _parts(cell: Any, answer: str) -> list[str]:
    """The options that a list, `AD`, `(A)(D)`, `A and D` or `0, 3` names."""
    if isinstance(cell, list):
        return list(map(read_reference, cell))
    if re.fullmatch("[A-Z]+|[a-z]+", answer):
        return list(answer)
    parts = re.split(r"[,;，、/&|()\[\]]|\band\b|(?<=\b\w)\s(?=\w\b)", answer)
    return [part.strip() for part in parts if part.strip()]


def _letters(locate: Locate, options: Options, parts: list[str]) -> str | None:
    """The sorted letters of the parts, if each names an option of its own."""
    letters = set()
    for part in parts:
        position = locate(options, part)
        if position is None or LETTERS[position] in letters:
            return None
        letters.add(LETTERS[position])
    return "".join(sorted(letters)) or None


def _by_label(options: Options, answer: str) -> int | None:
    if _SEVERAL_LABELS.fullmatch(answer) and answer[3:].strip() not in options.texts:
        # This is not the option (A) with the text (D).
        note_new_reading(_SEVERAL_RIGHT)
        return None
    labelled = LABELLED.fullmatch(answer)
    label = labelled["label"] if labelled else answer.rstrip(".")
    own_labels = [each.upper() for each in options.labels]
    letters = list(LETTERS[: len(options.texts)])
    for labels in (own_labels, letters):
        if label.upper() in labels:
            return labels.index(label.upper())
    return None


def _by_text(options: Options, answer: str) -> int | None:
    if answer in options.texts:
        return options.texts.index(answer)
    loose_texts = [text.casefold().strip("$.") for text in options.texts]
    return _position(answer.casefold().strip("$."), loose_texts)


def _from_zero(options: Options, answer: str) -> int | None:
    return _position(answer, [str(index) for index in range(len(options.texts))])


def _from_one(options: Options, answer: str) -> int | None:
    return _position(answer, [str(index + 1) for index in range(len(options.texts))])


def _position(wanted: str, texts: list[str]) -> int | None:
    return texts.index(wanted) if wanted in texts else None


_MEANINGS: dict[Locate, str] = {
    _by_text: "an option's text",
    _from_zero: "a position from 0",
    _from_one: "a position from 1",
}
