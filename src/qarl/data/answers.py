"""A column of references as final answers, with a word about those that a grader cannot be trusted with."""

import logging
import re
from collections import defaultdict
from typing import Any

from qarl.data.column_names import OPTIONS, key
from qarl.data.new_readings import note_new_reading
from qarl.data.references import answer_field, is_prose, marked_answer, read_reference
from qarl.data.rows import as_text, is_empty, unpack
from qarl.data.sheet_cells import CommaNumber, Rounded, SheetDate, SpoiledCell
from qarl.data.table import Table
from qarl.errors import QarlError

log = logging.getLogger(__name__)

_OWN_REWARD = "a reward of its own, as --reward FILE.py:FUNCTION, which gets the whole struct"
_SHOWN_SPOILED = 5
_PUZZLE_SHARE = 0.9
"""A set is one of puzzles when this share of its rows are.

An ordinary row may look like one by chance.
"""


def unpack_lists(cells: list[Any]) -> list[Any]:
    """Undo what saving as a table did: `['a', 'b']` is the list again.

    The interval `[1, 2]` stays text.
    """
    values = list(map(unpack, cells))
    # No interval has one end, so such a list shows that the whole column held lists.
    filled = [value for value in values if not is_empty(value)]
    is_list_column = all(isinstance(value, list) for value in filled) and 1 in map(len, filled)
    mended = []
    for cell, value in zip(cells, values, strict=True):
        items = value.get("text") if isinstance(value, dict) else value  # SQuAD's list is in a struct.
        is_list = isinstance(items, list) and (is_list_column or str in map(type, items))
        if is_list and isinstance(cell, str):
            note_new_reading("An answer that spells out a list is now read as that list, without its brackets.")
            cell = value
        mended.append(cell)
    return mended


def final_answers(table: Table, cells: list[Any]) -> list[str]:
    """Each row's answer, or "" where it has none."""
    answers = []
    doubts: dict[type, list[str]] = defaultdict(list)
    for row, cell in zip(table.rows, cells, strict=True):
        answer = read_reference(cell)
        if doubt := _doubt(cell):
            doubts[type(cell)].append(f"{row.place}: {doubt}")
        if isinstance(cell, SpoiledCell) and answer:
            note_new_reading("A spreadsheet's error, or a date that it made of a fraction, is no longer an answer.")
            answer = ""
        answers.append(answer)
    for kind, messages in doubts.items():
        for message in messages[: _SHOWN_SPOILED if kind is SpoiledCell else 1]:
            log.warning("%s", message)
    return answers


def _doubt(cell: Any) -> str | None:
    text = f"{as_text(cell):.40}"
    if isinstance(cell, SpoiledCell):
        remedy = "Mend the cell, format the column as text and save again."
        return f"the answer {text} is {cell.cause}, so the row has no answer. {remedy}"
    if isinstance(cell, CommaNumber):
        return f"the answer {text} is kept as written. If its comma is decimal, write a point."
    if isinstance(cell, Rounded):
        remedy = "To use what is shown, ROUND it."
        return f"the cell shows {cell.shown}, but its value differs, and is read as {text}. {remedy}"
    return None


def refuse_unusable(table: Table, cells: list[Any]) -> None:
    """Stop at a reference from which a built-in grader would get no answer to compare with."""
    for row, cell in zip(table.rows, cells, strict=True):
        if isinstance(cell, SheetDate):
            raise QarlError(
                f"{row.place}: the answer is the date or time {cell}, as a spreadsheet makes of 1/2 or 3:4. "
                "Format the column as text and type the answer again."
            )
        if isinstance(cell, dict) and cell and answer_field(cell) is None:
            raise QarlError(
                f"{row.place}: the answer has several fields ({', '.join(cell):.200}). "
                f"Name one with --answer-column COLUMN.FIELD, or give the set {_OWN_REWARD}."
            )


def warn_of_alternatives(table: Table, cells: list[Any], answers: list[str]) -> None:
    """A list of numbers is one answer in parts, but a list of names is often several ways to give one."""
    for row, cell, answer in zip(table.rows, cells, answers, strict=True):
        if isinstance(cell, list) and len(cell) > 1 and re.search(r"(?<![\\\w])[^\W\d]{3}.*, ", answer[:200]):
            log.warning(
                "%s: the answer is a list, so a response must give all of: %.80s. "
                "If any one of them is right, the set needs a reward of its own.",
                row.place,
                answer,
            )
            return


def without_unmarked_solutions(table: Table, cells: list[Any], answers: list[str]) -> list[str]:
    """Among worked solutions that mark their answers, one that marks none has no answer."""
    num_marked = 0
    unmarked = set()
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and marked_answer(cell.strip()) is not None:
            num_marked += 1
        elif is_prose(answers[index]):
            unmarked.add(index)
    if 2 * num_marked >= len(cells):
        return ["" if index in unmarked else answer for index, answer in enumerate(answers)]
    if 2 * len(unmarked) > len(cells):
        log.warning(
            "%s: the answers look like worked solutions, with no #### or \\boxed{} to mark the result. "
            "Name a column of final answers with --answer-column.",
            table.label,
        )
    return answers


def puzzle_warning(table: Table, column: str, questions: list[str], is_named: bool) -> str | None:
    """What to tell the user if the references are not answers but the puzzles themselves, as in Countdown."""
    structs = [unpack(cell) for cell in table.column(column)]
    if key(column) == "target" and not is_named and not isinstance(structs[0], dict):
        structs = [row.values for row in table.rows]  # The givens are columns beside the target.
    num_puzzles = sum(map(_is_puzzle, structs, questions))
    if num_puzzles < _PUZZLE_SHARE * len(structs):
        return None
    return (
        f"{table.label}: {column} is a part of the puzzle, not its answer, so a built-in grader would pay for "
        f"copying it or never pay. This set needs {_OWN_REWARD}. "
        "If it does hold the answer, name that with --answer-column COLUMN or COLUMN.FIELD."
    )


def _is_puzzle(struct: Any, question: str) -> bool:
    """Whether the answer is a number that the question gives, or a list of verdicts, beside a list of givens."""
    field = answer_field(struct) if isinstance(struct, dict) else None
    if field is None:
        return False
    answer = struct[field]
    givens = []
    for name, cell in struct.items():
        value = unpack(cell)
        if name != field and isinstance(value, list) and len(value) > 1 and key(name) not in OPTIONS:
            givens.append(_words(as_text(value)))
    if not givens:
        return False
    question_words = set(_words(question))
    number = as_text(answer).removeprefix("-")
    is_given = number.isdigit() and number in question_words
    is_verdicts = isinstance(answer, list) and all(isinstance(item, bool) for item in answer)
    return (is_given or is_verdicts) and any(map(question_words.issuperset, givens))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
