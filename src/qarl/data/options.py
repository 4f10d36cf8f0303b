"""Find the options of multiple-choice rows, and write them under the question."""

import hashlib
import json
import logging
import re
from itertools import islice
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from qarl.data.column_names import OPTIONS, key
from qarl.data.messages import edit_question, question_of
from qarl.data.new_readings import note_new_reading
from qarl.data.rows import as_lines, as_text, is_empty, unpack
from qarl.data.table import Table
from qarl.records import Prompt
from qarl.rewards.choices import reference_letters

log = logging.getLogger(__name__)

LABELLED = re.compile(r"\(?(?P<label>[A-Za-z]) ?(?:[):]|\.(?=\s))\s*(?P<text>.*)", re.DOTALL)
"""One option with its letter: `(A) red`."""

_MARKER = re.compile(r"(?:^|(?<=\s))\(?(?P<label>[A-Ja-j]) ?(?:\)|[.:](?=\s))")
"""A letter among options that are written in one text: `A) 1, B) 2`."""
_TIGHT_MARKER = re.compile(r"(?:(?<![^\s,;])|\()(?P<label>[A-Ja-j]) ?[).:]")
"""The same with no spaces, as in `A)1,B)2`. Much else looks like this."""

_COLUMN_PREFIXES = ("", "option_", "choice_", "answer_", "option", "choice", "op")
_DISTRACTOR = re.compile(r"(distractor|(incorrect|wrong)(_?(answer|option|choice))?)s?_?\d*")
_NO_OPTIONS = {"", "none", "null", "nan", "n/a", "-", "[]", "{}"}
_MOST_CANDIDATES = 500


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]
    """The set's own labels, if it has any."""


class OptionColumns(NamedTuple):
    names: list[str]
    rows: list[Options | None]
    """None for a row that has no options, or none that can be told apart."""


def find_options(table: Table) -> OptionColumns:
    candidates = table.called(OPTIONS)
    for name in candidates:
        rows = [_read_options(cell) for cell in table.column(name)]
        if any(rows):
            return OptionColumns([name], rows)
    if columns := _column_for_each_option(table):
        rows = []
        for cells in zip(*map(table.column, columns.values()), strict=True):
            rows.append(_read_options(dict(zip(columns, cells, strict=True))))
        return OptionColumns(list(columns.values()), rows)
    unreadable = [name for name in candidates if any(map(_as_written, table.column(name)))]
    return OptionColumns(unreadable[:1], [None] * len(table.rows))


def is_bare_multiple_choice(table: Table) -> bool:
    """Whether a table without a header is a question, its options and a letter, as in MMLU."""
    if table.has_header or len(table.columns) < 4:
        return False
    return table.has_words(table.columns[0]) and _holds_letters(table, table.columns[-1])


def options_from_distractors(table: Table, questions: list[str], cells: list[Any]) -> tuple[OptionColumns, list[Any]]:
    """For sets such as SciQ and GPQA, which give wrong answers: the options, and the answers as their letters."""
    names = table.called(["best_incorrect_answer"])
    names = names or [name for name in table.columns if _DISTRACTOR.fullmatch(key(name)) and table.has(name)]
    rows: list[Options | None] = []
    answers = []
    for question, cell, *distractors in zip(questions, cells, *map(table.column, names), strict=True):
        right = as_text(cell)
        texts = [right]
        for name, wrong in zip(names, map(unpack, distractors), strict=True):
            if isinstance(wrong, str) and name.endswith("s"):
                wrong = wrong.split("; ")  # As in TruthfulQA's "Incorrect Answers".
            texts.extend(map(as_text, wrong if isinstance(wrong, list) else [wrong]))
        distinct = sorted(set(texts) - {""})
        has_options = not is_empty(cell) and 2 <= len(distinct) <= len(LETTERS)
        texts = _shuffled(question, distinct) if has_options else []
        rows.append(Options(texts, []) if has_options else None)
        answers.append(LETTERS[texts.index(right)] if has_options else cell)
    if any(rows):
        note_new_reading("The right and wrong answers are now lettered options in the prompt, and the answer a letter.")
    return OptionColumns(names, rows), answers


def _shuffled(question: str, texts: list[str]) -> list[str]:
    """A hash orders the options, so the row alone decides its letter."""
    return sorted(texts, key=lambda text: hashlib.sha256(json.dumps([question, texts, text]).encode()).digest())


def unread_options(table: Table, found: OptionColumns) -> list[str]:
    """For each row, the text of options that could not be told apart.

    It goes into the prompt as it is.
    """
    texts = []
    for options, *cells in zip(found.rows, *map(table.column, found.names), strict=True):
        texts.append("" if options else "\n".join(filter(None, map(_as_written, cells))))
    places = [row.place for row, text in zip(table.rows, texts, strict=True) if text]
    if places:
        log.warning(
            "%s: the options cannot be told apart, so they go into the prompt as they are written (such rows: %d). "
            "Give them as a list to have them lettered.",
            places[0],
            len(places),
        )
    return texts


def with_options(prompt: Prompt, options: Options | None, unread: str) -> Prompt:
    """The question followed by its options, unless it lists them already."""

    def add(question: str) -> str:
        if options is None:
            if unread in question:
                return question
            note_new_reading("Options that cannot be told apart now go into the prompt as they are written.")
            return f"{question}\n{unread}"
        lines = [question]
        is_listed = True
        for letter, text in zip(LETTERS, options.texts, strict=False):
            lines.append(f"{letter}. {text}")
            is_listed &= any(f"{letter}{mark} {text}" in question for mark in ".):")
        return question if is_listed else "\n".join(lines)

    # Options alone are no question.
    return edit_question(prompt, add) if question_of(prompt).strip() else prompt


def _column_for_each_option(table: Table) -> dict[str, str]:
    """Columns such as `A`, `B`, `C` or `Option 1`, `Option 2`, by their labels."""
    if is_bare_multiple_choice(table):
        note_new_reading("In a table without a header, the columns before the answer's letter are now options.")
        return dict(zip(LETTERS, table.columns[1:-1], strict=False))
    by_key = {key(name): name for name in table.columns}
    for prefix in _COLUMN_PREFIXES:
        fewest = 2 if prefix.startswith(("op", "choice")) else 3
        for labels in (LETTERS, "123456789") if prefix else (LETTERS,):
            columns = {}
            for label in labels:
                if prefix + label.lower() not in by_key:
                    break
                columns[label] = by_key[prefix + label.lower()]
            # Bare columns named a, b and c are as likely to be a problem's numbers.
            if len(columns) >= fewest and (prefix or any(_holds_letters(table, name) for name in table.columns)):
                return columns
    return {}


def _holds_letters(table: Table, name: str) -> bool:
    texts = [as_text(cell) for cell in table.column(name) if not is_empty(cell)]
    return bool(texts) and all(map(reference_letters, texts))


def _read_options(cell: Any) -> Options | None:
    items, labels = _items_and_labels(unpack(cell))
    if not isinstance(items, list) or not 2 <= len(items) <= len(LETTERS):
        return None
    texts = list(map(as_text, items))
    matches = list(filter(None, map(LABELLED.fullmatch, texts)))
    if len(matches) == len(texts) and _in_order(matches):
        texts = [match["text"] for match in matches]
    if not isinstance(labels, list) or len(labels) != len(texts):
        labels = []
    return Options(texts, list(map(as_text, labels)))


def _items_and_labels(value: Any) -> tuple[Any, Any]:
    if isinstance(value, str):
        return _split_text(value), []
    # ARC: {"text": [...], "label": [...]}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return value["text"], value.get("label")
    # {"A": ..., "B": ...}
    if isinstance(value, dict) and all(len(label) == 1 for label in value):
        labels = sorted(label for label in value if not is_empty(value[label]))
        return [value[label] for label in labels], labels
    # [{"label": "A", "text": ...}, ...]
    if isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels = [item["label"] for item in value if "label" in item]
        return [item["text"] for item in value], labels
    return value, []


def _split_text(text: str) -> list[str]:
    """The options of `A) 1, B) 2`, on one line or on several."""
    markers = list(_MARKER.finditer(text))
    if len(markers) < 2 or not _in_order(markers):
        markers = _markers_in_sequence(text)
        if len(markers) > 1:
            note_new_reading("Options in one text that were left out of the prompt are now in it.")
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    options = []
    for marker, end in zip(markers, ends, strict=False):
        options.append(text[marker.end() : end].strip().rstrip(",; "))
    return options


def _markers_in_sequence(text: str) -> list[re.Match[str]]:
    """The markers that run A, B, C in one style and outside brackets: not the `b)` of `2(a + b)`."""
    first = _TIGHT_MARKER.match(text, len(text) - len(text.lstrip()))
    if not first or first["label"] not in "Aa":
        return []
    markers = [first]
    for candidate in islice(_TIGHT_MARKER.finditer(text, first.end()), _MOST_CANDIDATES):
        last = markers[-1]
        option = text[last.end() : candidate.start()]
        in_brackets = option.count("(") + option.count("[") > option.count(")") + option.count("]")
        in_style = candidate[0] == first[0].replace(first["label"], candidate["label"])
        if in_brackets or not in_style:
            continue
        step = ord(candidate["label"]) - ord(last["label"])
        if step == 1:
            markers.append(candidate)
        elif 1 < step < 10:
            return []  # A letter is missing, so the text is not understood.
    return markers


def _in_order(matches: list[re.Match[str]]) -> bool:
    labels = "".join(match["label"] for match in matches)
    return labels.upper() == LETTERS[: len(labels)]


def _as_written(cell: Any) -> str:
    """A cell's text, if it could be options. A struct such as {"timeout": 3} holds settings."""
    value = unpack(cell)
    if isinstance(value, dict) and sum(isinstance(item, str | list) for item in value.values()) < 2:
        return ""
    text = as_lines(value)
    return "" if text.casefold() in _NO_OPTIONS else text
