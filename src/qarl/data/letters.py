"""The answers of multiple-choice rows, as the letters of their options: `B`, or `AD` where two are right."""

import logging
import re
from collections.abc import Callable
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any

from qarl.data.new_readings import note_new_reading
from qarl.data.options import LABELLED, Options
from qarl.data.references import read_reference
from qarl.data.table import Table
from qarl.errors import QarlError
from qarl.rewards.choices import reference_letters

log = logging.getLogger(__name__)

_LABEL = "a label"
_TEXT = "an option's text"
_FROM_ZERO = "a position from 0"
_FROM_ONE = "a position from 1"
_SEVERAL_RIGHT = "An answer that names several options is now their letters, such as AD."

Locate = Callable[[Options, str], int | None]
"""Gives the position of the option that an answer names, if it names one."""


def as_letters(table: Table, options: list[Options | None], cells: list[Any], answers: list[str]) -> list[str]:
    """One reading must fit every row, since a 1 may be a position or a text. Rows without options keep their answer."""
    if not any(options):
        return answers
    for several in (False, True):
        readings = _readings(options, cells, answers, several)
        fitting = [meaning for meaning, letters in readings.items() if None not in letters]
        if fitting:
            break
    else:
        closest = min(readings.values(), key=lambda letters: letters.count(None))
        index = closest.index(None)
        raise QarlError(
            f"{table.rows[index].place}: the answer {answers[index]:.60} names none of the row's options. "
            "Give the right option's letter."
        )
    if several:
        note_new_reading(_SEVERAL_RIGHT)
    best = fitting[0]
    rivals = [meaning for meaning in fitting if readings[meaning] != readings[best]]
    if rivals and best != _LABEL:
        doubt = f"each answer is read as {best}, but could be {rivals[0]}"
        log.warning("%s: %s. Give letters to be sure.", table.label, doubt)
    return [letters or "" for letters in readings[best]]


def _readings(
    options: list[Options | None], cells: list[Any], answers: list[str], several: bool
) -> dict[str, list[str | None]]:
    """Each row's letters by each meaning of the answers, the likeliest first. None where they name no option."""
    rows = list(zip(options, cells, answers, strict=True))
    order = [_LABEL, _TEXT, _FROM_ZERO, _FROM_ONE]
    if all(_is_numeric(cell, several) for choices, cell, answer in rows if choices and answer):
        order = [_LABEL, _FROM_ZERO, _TEXT, _FROM_ONE]
    readings: dict[str, list[str | None]] = {meaning: [] for meaning in order}
    for meaning, letters in readings.items():
        locate = _LOCATORS[meaning]
        for choices, cell, answer in rows:
            found = _letters(locate, choices, [answer]) if choices and answer else answer
            if choices and several and found is None:
                found = _letters(locate, choices, _parts(cell, answer))
            letters.append(found)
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
    labelled = LABELLED.fullmatch(answer)
    if labelled and len(reference_letters(answer.upper())) > 1 and labelled["text"] not in options.texts:
        # "(A)(D)" is not the option (A) with the text (D).
        note_new_reading(_SEVERAL_RIGHT)
        return None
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


def _by_number(options: Options, answer: str, first: int) -> int | None:
    return _position(answer, [str(first + index) for index in range(len(options.texts))])


def _position(wanted: str, texts: list[str]) -> int | None:
    return texts.index(wanted) if wanted in texts else None


_LOCATORS: dict[str, Locate] = {
    _LABEL: _by_label,
    _TEXT: _by_text,
    _FROM_ZERO: partial(_by_number, first=0),
    _FROM_ONE: partial(_by_number, first=1),
}
