"""Turn a table's rows into problems, and say what was inferred and skipped."""

import json
import logging
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from qarl.data.choices import Options, as_letters, find_options, with_options
from qarl.data.column_names import core
from qarl.data.columns import Table, infer_answer, infer_prompt
from qarl.data.messages import edit_question, question_of, read_prompt
from qarl.data.references import is_prose, marked_answer, read_reference
from qarl.data.rows import SheetDate, as_text
from qarl.errors import QarlError
from qarl.records import Problem, Prompt

log = logging.getLogger(__name__)


def make_problems(
    table: Table, prompt_columns: Sequence[str], answer_column: str | None, need_answer: bool
) -> list[Problem]:
    """Columns that are not named are inferred. Rows with an empty prompt, or an empty needed answer, are skipped."""
    prompt_columns = prompt_columns or infer_prompt(table)
    option_columns, options = find_options(table)
    prompts, replies = _prompts(
        table, [name for name in prompt_columns if name not in option_columns] or prompt_columns
    )
    try:
        answer_column = answer_column or infer_answer(table, prompt_columns, has_options=bool(option_columns))
    except QarlError:
        if need_answer:
            raise
    if need_answer and not answer_column and not any(replies):
        raise table.lacks("answer column", "Name one with --answer-column.")
    answers = _answers(table, table.column(answer_column) if answer_column else replies, options, need_answer)

    problems = []
    skipped: dict[str, list[str]] = {"prompt": [], "answer": []}
    for row, prompt, choices, answer in zip(table.rows, prompts, options, answers, strict=True):
        if not question_of(prompt).strip():
            skipped["prompt"].append(row.place)
        elif need_answer and not answer:
            skipped["answer"].append(row.place)
        else:
            whole = edit_question(prompt, partial(with_options, options=choices)) if choices else prompt
            problems.append(Problem(whole, answer or None, row.values))
    for part, places in skipped.items():
        if places:
            shown = "; ".join(place.removeprefix(f"{table.label}, ") for place in places[:5])
            more = "; ..." if len(places) > 5 else ""
            log.warning(
                "%s: skipped %s with an empty %s (%s%s)", table.label, counted(len(places), "row"), part, shown, more
            )
    if not problems:
        raise QarlError(f"every row of {table.label} has an empty prompt or answer. Check the columns and their cells.")

    repeats = len(problems) - len({json.dumps([problem.prompt, problem.answer]) for problem in problems})
    log.info(
        "%s: %s, %d repeated and kept, %d skipped. Prompt: %s (%s). %sAnswer: %s.",
        *(table.label, counted(len(problems), "problem"), repeats, len(table.rows) - len(problems)),
        " + ".join(prompt_columns),
        "text" if isinstance(problems[0].prompt, str) else "messages",
        f"Options: {', '.join(option_columns)}. " if option_columns else "",
        answer_column or ("the last assistant message" if any(replies) else "none"),
    )
    _warn_of_lost_backslashes(table, prompts, answers)
    return problems


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _prompts(table: Table, columns: Sequence[str]) -> tuple[list[Prompt], list[str | None]]:
    """Each row's prompt, and the assistant's reply where the row is a whole conversation."""
    prompts: list[Prompt] = []
    replies: list[str | None] = []
    for row, *cells in zip(table.rows, *map(table.column, columns), strict=True):
        parts = [read_prompt(row.place, cell) for cell in cells]
        prompt, reply = parts[0], None
        if len(parts) > 1:
            texts = [part.strip() for part in parts if isinstance(part, str)]
            if len(texts) < len(parts):
                raise QarlError(f"{row.place}: messages cannot be joined to other columns. Name one --prompt-column.")
            prompt = "\n".join(filter(None, texts))
        # As in TRL, an assistant message that ends a `prompt` is the start of the response, and stays.
        elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and core(columns[0]) != "prompt":
            prompt, reply = prompt[:-1], prompt[-1]["content"]
        prompts.append(prompt)
        replies.append(reply)
    return prompts, replies


def _answers(table: Table, raw: list[Any], options: list[Options | None], needed: bool) -> list[str]:
    answers = [read_reference(value) for value in raw]
    try:
        answers = as_letters(table, options, raw, answers)
    except QarlError:
        if needed:
            raise
    if not needed:
        return answers
    for row, value, answer in zip(table.rows, raw, answers, strict=True):
        if isinstance(value, SheetDate):
            raise QarlError(
                f"{row.place}: the answer is the date or time {value}, as a spreadsheet makes of 1/2 or 3:4. "
                "Format the column as text and type the answer again."
            )
        if isinstance(value, dict) and answer == as_text(value):
            raise QarlError(
                f"{row.place}: the answer has several fields ({', '.join(value):.200}). "
                "Name one with --answer-column COLUMN.FIELD."
            )
    marked = [isinstance(value, str) and marked_answer(value.strip()) is not None for value in raw]
    unmarked = {index for index, answer in enumerate(answers) if not marked[index] and is_prose(answer)}
    if 2 * sum(marked) >= len(raw):
        # Among worked solutions that mark their answers, one that marks none has no answer.
        return ["" if index in unmarked else answer for index, answer in enumerate(answers)]
    if 2 * len(unmarked) > len(raw):
        log.warning(
            "%s: the answers look like worked solutions, with no #### or \\boxed{} to mark the result. "
            "Name a column of final answers with --answer-column.",
            table.label,
        )
    return answers


def _warn_of_lost_backslashes(table: Table, prompts: list[Prompt], answers: list[str]) -> None:
    for row, prompt, answer in zip(table.rows, prompts, answers, strict=True):
        if re.search(r"\x08oxed|\x08egin|\x0crac|\times\b|\text\{", f"{question_of(prompt)} {answer}"):
            log.warning(r"%s: LaTeX has lost a backslash. In JSON and Python, \frac is written \\frac.", row.place)
            return
