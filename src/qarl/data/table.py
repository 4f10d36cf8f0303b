"""The rows of one source, seen as columns."""

from collections.abc import Sequence
from typing import Any

from qarl.data.column_names import core, key, numbered_name
from qarl.data.rows import MAX_COLUMNS, TOO_WIDE, Row, as_text, is_empty, unpack
from qarl.errors import QarlError

_LISTED_COLUMNS = 30


class Table:
    """A column is found whatever its case, and `a.b` is a field inside the column `a`."""

    def __init__(self, label: str, rows: list[Row]) -> None:
        self.label = label
        self.rows = rows
        names: dict[str, None] = {}
        for row in rows:
            names.update(dict.fromkeys(row.values))
            if len(names) > MAX_COLUMNS:
                raise QarlError(f"{row.place}: {TOO_WIDE}")
        self.columns = list(names)
        self.has_header = self.columns != list(map(numbered_name, range(len(names))))

    def column(self, name: str) -> list[Any]:
        return [lookup(row.values, name) for row in self.rows]

    def has(self, name: str) -> bool:
        """Whether the column exists and holds anything."""
        return any(not is_empty(lookup(row.values, name)) for row in self.rows)

    def has_words(self, name: str) -> bool:
        return any(" " in as_text(cell) for cell in self.column(name))

    def called(self, usual_names: Sequence[str]) -> list[str]:
        """The columns that have one of these names and hold anything, in the order of the names."""
        found = []
        for usual in usual_names:
            if "." in usual:
                found.append(usual)
            else:
                found.extend(name for name in self.columns if core(name) == usual)
        return list(filter(self.has, found))

    def lacks(self, what: str, remedy: str) -> QarlError:
        listed = []
        for name in self.columns[:_LISTED_COLUMNS]:
            listed.append(f"{name:.40}" if self.has(name) else f"{name:.40} (empty)")
        return QarlError(f"{self.label} has no {what} (it has: {', '.join(listed) or 'none'}). {remedy}")


def lookup(values: Any, name: str) -> Any:
    if not isinstance(values, dict):
        return None
    if name in values:
        return values[name]
    wanted = key(name)
    for other, value in values.items():
        if key(other) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    if not dot:
        return None
    return lookup(unpack(lookup(values, outer)), inner)
