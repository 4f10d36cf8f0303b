"""Infer which columns hold the prompt and the answer."""

from collections.abc import Callable, Sequence
from typing import Any

from qarl.data import column_names as names
from qarl.data.column_names import core, key, numbered_name
from qarl.data.new_readings import note_new_reading
from qarl.data.references import read_reference
from qarl.data.rows import as_text, is_empty
from qarl.data.table import Table
from qarl.errors import QarlError


def infer_prompt(table: Table) -> list[str]:
    """The columns that make up the whole problem, in reading order."""
    if _is_bare_pairs(table):
        return [table.columns[-2]]
    candidates = _best_called(table, names.PROMPT_RANKING)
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
    taken = set(map(key, prompt_columns))
    for usual_names in ranking:
        candidates = [name for name in table.called(usual_names) if key(name) not in taken]
        if candidates:
            return _choose(table, candidates, read_reference, "answer")
    if _is_bare_pairs(table) and key(table.columns[-1]) not in taken:
        return table.columns[-1]
    return None


def _best_called(table: Table, ranking: Sequence[Sequence[str]]) -> list[str]:
    for usual_names in ranking:
        if found := table.called(usual_names):
            return found
    return []


def _is_bare_pairs(table: Table) -> bool:
    """Whether a table without a header is a question and its answer, perhaps after an id."""
    width = len(table.columns)
    if width not in (2, 3) or table.columns != list(map(numbered_name, range(width))):
        return False
    *ids, questions, _ = table.columns
    if ids:
        return _has_words(table, questions) and not _has_words(table, ids[0])
    # Of two columns, the first may still be an id or the answer.
    return _has_words(table, questions) or not _has_words(table, table.columns[-1])


def _has_words(table: Table, name: str) -> bool:
    return any(" " in as_text(cell) for cell in table.column(name))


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
