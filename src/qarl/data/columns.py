"""Infer which columns hold the prompt and the answer."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from qarl.data import column_names as names
from qarl.data.column_names import core, key
from qarl.data.new_readings import note_new_reading
from qarl.data.options import is_bare_multiple_choice
from qarl.data.references import read_reference
from qarl.data.rows import as_text, is_empty
from qarl.data.table import Table
from qarl.errors import QarlError


def infer_prompt(table: Table) -> list[str]:
    """The columns that make up the whole problem, in reading order."""
    if question := _bare_question(table):
        return [question]
    candidates = _best_called(table, names.PROMPT_RANKING, taken=())
    if not candidates:
        raise table.lacks("prompt column", "Name one with --prompt-column ('column 1' if there is no header).")
    if list(map(core, candidates)) == ["instruction", "input"]:
        return candidates
    question = _choose(table, candidates, as_text, "prompt")
    if core(question) == "prompt":
        # TRL and verl hold the finished prompt here, but a `prompt` that
        # never varies is only an instruction.
        if not _varies(table, question):
            rivals = [name for name in table.called(names.QUESTIONS) if _varies(table, name)]
            _choose(table, [question, *rivals], as_text, "prompt")
        return [question]
    holds_messages = any(isinstance(value, list | dict) for value in table.column(question))
    if holds_messages:
        return [question]
    return [*_contexts(table, question), question]


def infer_answer(table: Table, prompt_columns: Sequence[str], has_options: bool) -> str | None:
    ranking = list(names.ANSWER_RANKING)
    question = core(prompt_columns[-1])
    if has_options:
        ranking.insert(ranking.index(names.ANSWERS) + 1, (*names.CHOICE_ANSWERS, "label"))
    elif question == "q":
        ranking.append(("a",))
    elif question == "qa_question":
        ranking.append(("qa.answer",))
    elif question != "text":  # Beside `text`, a `label` is usually a class number.
        ranking.append(("label",))
    if table.called(["incorrect_answer"]):
        ranking.insert(0, ("best_answer",))  # TruthfulQA's `correct_answers` are many wordings of this one.
    taken = set(map(key, prompt_columns))
    if candidates := _best_called(table, ranking, taken):
        return _choose(table, candidates, read_reference, "answer")
    if _bare_question(table) and key(table.columns[-1]) not in taken:
        return table.columns[-1]
    return None


def _best_called(table: Table, ranking: Sequence[Sequence[str]], taken: Collection[str]) -> list[str]:
    for usual_names in ranking:
        if found := [name for name in table.called(usual_names) if key(name) not in taken]:
            return found
    return []


def _bare_question(table: Table) -> str | None:
    """The question of a table that has no header and ends in the answer. An id may come first, or options between."""
    if is_bare_multiple_choice(table):
        return table.columns[0]
    if table.has_header or len(table.columns) not in (2, 3):
        return None
    *ids, question, answer = table.columns
    if ids:
        is_question = table.has_words(question) and not table.has_words(ids[0])
    else:
        # Of two columns, the first may still be an id or the answer.
        is_question = table.has_words(question) or not table.has_words(answer)
    return question if is_question else None


def _contexts(table: Table, question: str) -> list[str]:
    """The passages and tables that the question is about, and does not hold already."""
    questions = list(map(as_text, table.column(question)))
    contexts = []
    for name in table.called(names.CONTEXTS):
        cells = table.column(name)
        if all(as_text(cell) in text for cell, text in zip(cells, questions, strict=True)):
            continue
        contexts.append(name)
        if core(name) not in names.PASSAGES:
            note_new_reading(f"The column {name} is now part of the prompt.")
    return contexts


def _choose(table: Table, candidates: list[str], read: Callable[[Any], str], role: str) -> str:
    """The first candidate, provided that the others agree with it in every row."""
    first, *others = candidates
    for other in others:
        for row, cell, other_cell in zip(table.rows, table.column(first), table.column(other), strict=True):
            if not is_empty(other_cell) and read(cell) != read(other_cell):
                raise QarlError(
                    f"{row.place}: the {role} could be in any of these columns, which differ: "
                    f"{', '.join(candidates)}. Choose with --{role}-column."
                )
    return first


def _varies(table: Table, name: str) -> bool:
    return len(set(map(as_text, table.column(name)))) > 1
