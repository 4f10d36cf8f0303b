"""Infer which columns hold the prompt and the answer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qarl.data import column_names as names
from qarl.data.column_names import core, key
from qarl.data.references import read_reference
from qarl.data.rows import MAX_COLUMNS, TOO_WIDE, Row, as_text, is_empty, unpack
from qarl.errors import QarlError


class Table:
    """The rows of one source. A column is found whatever its case, and `a.b` is a field inside the column `a`."""

    def __init__(self, label: str, rows: list[Row]) -> None:
        self.label, self.rows = label, rows
        self.columns: dict[str, None] = {}
        for row in rows:
            self.columns.update(dict.fromkeys(row.values))
            if len(self.columns) > MAX_COLUMNS:
                raise QarlError(f"{row.place}: {TOO_WIDE}")

    def column(self, name: str) -> list[Any]:
        return [_lookup(row.values, name) for row in self.rows]

    def has(self, name: str) -> bool:
        return any(not is_empty(_lookup(row.values, name)) for row in self.rows)

    def called(self, group: Sequence[str]) -> list[str]:
        """The columns with one of these names that hold anything, in the group's order."""
        found = [name for name in self.columns if core(name) in group] + [name for name in group if "." in name]
        return sorted(filter(self.has, found), key=lambda name: group.index(name if name in group else core(name)))

    def lacks(self, what: str, remedy: str) -> QarlError:
        listed = ", ".join(f"{name:.40}{'' if self.has(name) else ' (empty)'}" for name in list(self.columns)[:30])
        return QarlError(f"{self.label} has no {what} (it has: {listed or 'none'}). {remedy}")


def _lookup(values: Any, name: str) -> Any:
    if not isinstance(values, dict):
        return None
    if name in values:
        return values[name]
    wanted = key(name)
    for other, value in values.items():
        if key(other) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    return _lookup(unpack(_lookup(values, outer)), inner) if dot else None


def infer_prompt(table: Table) -> list[str]:
    """The columns that make up the whole problem, in reading order."""
    found = next(filter(None, map(table.called, names.PROMPT_RANKING)), [])
    if not found:
        raise table.lacks("prompt column", "Name one with --prompt-column.")
    if [core(name) for name in found] == ["instruction", "input"]:
        return found
    chosen = _only(table, found, as_text, "prompt")
    if core(chosen) == "prompt":
        # TRL and verl hold the finished prompt here, but a `prompt` that never varies is only an instruction.
        if not _varies(table, chosen):
            rivals = [name for name in table.called(names.QUESTIONS) if _varies(table, name)]
            _only(table, [chosen, *rivals], as_text, "prompt")
        return [chosen]
    if any(isinstance(value, list | dict) for value in table.column(chosen)):
        return [chosen]
    return [*(name for name in table.called(names.CONTEXTS) if _adds_text(table, name, chosen)), chosen]


def infer_answer(table: Table, prompt: Sequence[str], has_options: bool) -> str | None:
    ranking = [*names.ANSWER_RANKING]
    if has_options:
        ranking.insert(3, (*names.CHOICE_ANSWERS, "label"))
    elif core(prompt[-1]) == "q":
        ranking.append(("a",))
    elif core(prompt[-1]) != "text":
        # Beside `text`, a `label` is usually a class number.
        ranking.append(("label",))
    for group in ranking:
        if found := [name for name in table.called(group) if key(name) not in map(key, prompt)]:
            return _only(table, found, read_reference, "answer")
    return None


def _only(table: Table, found: list[str], read: Callable[[Any], str], role: str) -> str:
    """The first of several candidates, provided that it makes no difference."""
    for other in found[1:]:
        for row, first, second in zip(table.rows, table.column(found[0]), table.column(other), strict=True):
            if not is_empty(second) and read(first) != read(second):
                raise QarlError(
                    f"{row.place}: the {role} could be in any of these columns, which differ: {', '.join(found)}. "
                    f"Choose with --{role}-column."
                )
    return found[0]


def _varies(table: Table, name: str) -> bool:
    return len(set(map(as_text, table.column(name)))) > 1


def _adds_text(table: Table, context: str, question: str) -> bool:
    pairs: Iterable[tuple[Any, Any]] = zip(table.column(context), table.column(question), strict=True)
    return any(as_text(before) not in as_text(text) for before, text in pairs)
