"""Turn a table's rows into problems, and say what was inferred, skipped and left unused."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from qarl.data.answers import (
    final_answers,
    puzzle_warning,
    refuse_unusable,
    unpack_lists,
    warn_of_alternatives,
    without_unmarked_solutions,
)
from qarl.data.column_names import core
from qarl.data.columns import infer_answer, infer_prompt
from qarl.data.letters import as_letters
from qarl.data.messages import is_messages, question_of, read_prompt
from qarl.data.options import (
    Options,
    find_options,
    options_from_distractors,
    unread_options,
    with_options,
)
from qarl.data.rows import as_lines
from qarl.data.table import Table
from qarl.data.unused import unused_columns, warn_of_unused_text
from qarl.errors import QarlError
from qarl.records import Problem, Prompt

log = logging.getLogger(__name__)

_NO_ANSWER_REMEDY = "If your own reward needs no answers, check the file with `qarl data --no-answer`."
_LISTED_PLACES = 5

# What \boxed, \begin, \frac, \times and \text become when their backslash is read as an escape.
_LOST_BACKSLASH = re.compile(r"\x08oxed|\x08egin|\x0crac|\times\b|\text\{")


def make_problems(
    table: Table,
    prompt_columns: Sequence[str],
    answer_column: str | None,
    need_answer: bool,
    allow_puzzles: bool = False,
) -> list[Problem]:
    """Columns that are not named are inferred.

    `need_answer` is for a built-in grader; a user's reward needs none.
    """
    prompt_columns = prompt_columns or infer_prompt(table)
    options = find_options(table)
    # Options that can be read are lettered, even if their column was named as a part of the prompt.
    lettered = options.names if any(options.rows) else []
    question_columns = [name for name in prompt_columns if name not in lettered]
    prompts, replies = _read_prompts(table, question_columns or prompt_columns)
    questions = list(map(question_of, prompts))

    is_named = answer_column is not None
    if not is_named:
        # A user's reward gets the whole row, so an answer that cannot be found stops nothing.
        with nullcontext() if need_answer else suppress(QarlError):
            answer_column = infer_answer(table, prompt_columns, has_options=bool(options.names))
    if need_answer and not answer_column and not any(replies):
        raise table.lacks("answer column", f"Name one with --answer-column. {_NO_ANSWER_REMEDY}")
    cells = table.column(answer_column) if answer_column else replies
    if need_answer and answer_column:
        puzzle = puzzle_warning(table, answer_column, questions, is_named)
        if puzzle and not allow_puzzles:
            raise QarlError(puzzle)
        if puzzle:
            log.warning("%s", puzzle)

    unread = unread_options(table, options)
    if answer_column and not options.names:
        options, cells = options_from_distractors(table, questions, cells)
    answers = _read_answers(table, cells, options.rows, need_answer)
    prompts = list(map(with_options, prompts, options.rows, unread))

    problems = _usable_problems(table, prompts, answers, need_answer)
    used = [*prompt_columns, *options.names, answer_column or ""]
    unused = unused_columns(table, used)
    answer_source = answer_column or ("the last assistant message" if any(replies) else "none")
    _log_summary(table, problems, prompt_columns, options.names, answer_source, unused)
    warn_of_unused_text(table, unused, prompts)
    _warn_of_lost_backslashes(table, questions, answers)
    return problems


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _read_prompts(table: Table, columns: Sequence[str]) -> tuple[list[Prompt], list[str | None]]:
    """Each row's prompt, and the assistant's reply where the row is a whole conversation."""
    prompts: list[Prompt] = []
    replies: list[str | None] = []
    for row, *cells in zip(table.rows, *map(table.column, columns), strict=True):
        prompt = read_prompt(row.place, cells[0]) if len(cells) == 1 else _join(row.place, cells)
        reply = None
        # As in TRL, an assistant message that ends a `prompt` is the
        # start of the response, and stays.
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and core(columns[0]) != "prompt":
            reply = prompt.pop()["content"]
        prompts.append(prompt)
        replies.append(reply)
    return prompts, replies


def _join(place: str, cells: list[Any]) -> str:
    if any(map(is_messages, cells)):
        raise QarlError(f"{place}: messages cannot be joined to other columns. Name one --prompt-column.")
    return "\n".join(filter(None, map(as_lines, cells)))


def _read_answers(
    table: Table,
    cells: list[Any],
    options: list[Options | None],
    need_answer: bool,
) -> list[str]:
    cells = unpack_lists(cells)
    answers = final_answers(table, cells)
    if not need_answer:
        # A user's reward gets the whole row, so an answer that names no option stops nothing.
        with suppress(QarlError):
            answers = as_letters(table, options, cells, answers)
        return answers
    answers = as_letters(table, options, cells, answers)
    refuse_unusable(table, cells)
    warn_of_alternatives(table, cells, answers)
    return without_unmarked_solutions(table, cells, answers)


def _usable_problems(
    table: Table,
    prompts: list[Prompt],
    answers: list[str],
    need_answer: bool,
) -> list[Problem]:
    """Rows with an empty prompt, or an empty answer where one is needed, are skipped."""
    problems = []
    no_prompt = []
    no_answer = []
    for row, prompt, answer in zip(table.rows, prompts, answers, strict=True):
        if not question_of(prompt).strip():
            no_prompt.append(row.place)
        elif need_answer and not answer:
            no_answer.append(row.place)
        else:
            problems.append(Problem(prompt, answer or None, row.values))
    _warn_of_skipped(table, "prompt", no_prompt)
    _warn_of_skipped(table, "answer", no_answer)
    if not problems:
        raise QarlError(
            f"every row of {table.label} has an empty prompt or answer. Check the columns and their cells. "
            + (_NO_ANSWER_REMEDY if no_answer else "")
        )
    return problems


def _warn_of_skipped(table: Table, empty_part: str, places: list[str]) -> None:
    if not places:
        return
    listed = [place.removeprefix(f"{table.label}, ") for place in places[:_LISTED_PLACES]]
    if len(places) > _LISTED_PLACES:
        listed.append("...")
    rows = _counted(len(places), "row")
    log.warning("%s: skipped %s with an empty %s (%s)", table.label, rows, empty_part, "; ".join(listed))


def _log_summary(
    table: Table,
    problems: list[Problem],
    prompt_columns: Sequence[str],
    option_columns: Sequence[str],
    answer_source: str,
    unused: Sequence[str],
) -> None:
    distinct = {json.dumps([problem.prompt, problem.answer]) for problem in problems}
    num_repeats = len(problems) - len(distinct)
    num_skipped = len(table.rows) - len(problems)
    kind = "text" if isinstance(problems[0].prompt, str) else "messages"
    sentences = [
        f"{_counted(len(problems), 'problem')}, {num_repeats} repeated and kept, {num_skipped} skipped.",
        f"Prompt: {' + '.join(prompt_columns)} ({kind}).",
    ]
    if option_columns:
        sentences.append(f"Options: {', '.join(option_columns)}.")
    sentences.append(f"Answer: {answer_source}.")
    if unused:
        sentences.append(f"Unused: {', '.join(unused)}.")
    log.info("%s: %s", table.label, " ".join(sentences))


def _warn_of_lost_backslashes(table: Table, questions: list[str], answers: list[str]) -> None:
    for row, question, answer in zip(table.rows, questions, answers, strict=True):
        if _LOST_BACKSLASH.search(f"{question} {answer}"):
            log.warning(
                r"%s: LaTeX has lost a backslash. In JSON and Python, \frac is written \\frac.",
                row.place,
            )
            return
