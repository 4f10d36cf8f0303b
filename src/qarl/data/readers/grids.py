"""Rows from a grid of cells, as people lay one out: with titles, gaps and totals around the table."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from qarl.data.column_names import core, is_answer_name, is_prompt_name, key, numbered_name
from qarl.data.rows import MAX_COLUMNS, TOO_WIDE, Row, as_text, is_empty, make_row
from qarl.data.sheet_cells import mark_if_doubtful
from qarl.errors import QarlError

log = logging.getLogger(__name__)

HEADER_WITHIN = 50
"""The header is among this many first rows that are not empty."""

_NOT_A_NAME = re.compile(r"^[-$]?[\d.,/]+%?$|[?=+]|(\S+\s+){4}")
"""A number, a question, a formula or a sentence."""


class GridRow(NamedTuple):
    place: str
    cells: Sequence[Any]


def read_grid(grid: Iterable[GridRow], named_columns: Collection[str], separator: str | None) -> list[Row]:
    """The rows below the header.

    A workbook has no `separator`. In text, a row that is wider than the header is broken.
    """
    filled = filled_rows(grid)
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        return []
    header, body = _split_header(top, filled, named_columns)
    names = _column_names(header)

    rows = []
    short_places = []
    for place, cells in body:
        if cells == header.cells:  # A header that is repeated on each page
            continue
        if separator and _width(cells[len(names) :]):
            raise QarlError(
                f"{place}: the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put double quotes around text that holds the separator."
            )
        if separator and len(cells) < len(names):
            short_places.append(place)
        marked = [mark_if_doubtful(cell, separator) for cell in cells]
        rows.append(make_row(place, _by_name(names, marked)))

    if short_places:
        log.warning(
            "%s has fewer cells than the header (such rows: %d). Check that none is missing.",
            short_places[0],
            len(short_places),
        )
    if rows and _is_total(rows[-1]):
        log.info("%s is a total, and is left out", rows.pop().place)
    return rows


def filled_rows(grid: Iterable[GridRow]) -> Iterator[GridRow]:
    return (row for row in grid if _width(row.cells))


def header_score(cells: Sequence[Any], named_columns: Collection[str]) -> int:
    """A point each for naming a prompt and an answer, and two for each column that the user named."""
    names = [cell for cell in cells[:MAX_COLUMNS] if isinstance(cell, str)]
    keys = set(map(key, names))
    num_named = len(keys.intersection(map(key, named_columns)))
    # One-letter names count only together, since they are also the answers of multiple-choice rows.
    if not {"q", "a"} <= keys:
        names = [name for name in names if len(core(name)) > 1]
    return 2 * num_named + any(map(is_prompt_name, names)) + any(map(is_answer_name, names))


def _split_header(
    top: list[GridRow], rest: Iterator[GridRow], named_columns: Collection[str]
) -> tuple[GridRow, Iterable[GridRow]]:
    """The header and the rows below it.

    A table without a header gets one that numbers its columns.
    """
    widths = Counter(_width(row.cells) for row in top)
    [(usual_width, _)] = widths.most_common(1)

    def is_full(row: GridRow) -> bool:
        return _width(row.cells) >= usual_width

    header = max(top, key=lambda row: (header_score(row.cells, named_columns), is_full(row)))
    if not _names_a_prompt(header, named_columns):
        later_rows = list(rest)
        _refuse_late_header(later_rows, named_columns)
        rest = iter(later_rows)
        first = next(filter(is_full, top))
        if _is_a_problem(first, named_columns):
            log.warning("%s is read as a problem, since no row names the columns.", first.place)
            numbers = GridRow(first.place, [numbered_name(index) for index in range(len(first.cells))])
            return numbers, chain(top[top.index(first) :], rest)
    if header is not top[0]:
        log.info("%s is the header; what is above it is left out", header.place)
    return header, chain(top[top.index(header) + 1 :], rest)


def _names_a_prompt(header: GridRow, named_columns: Collection[str]) -> bool:
    wanted = {key(name) for name in named_columns}
    wanted |= {key(name.partition(".")[0]) for name in named_columns}
    names = list(map(as_text, header.cells[:MAX_COLUMNS]))
    if header_score(header.cells, named_columns):
        # A header may leave a column unnamed, which the user then gives by its number.
        names = [name or numbered_name(index) for index, name in enumerate(names)]
    return any(is_prompt_name(name) or key(name) in wanted for name in names)


def _is_a_problem(first: GridRow, named_columns: Collection[str]) -> bool:
    """Whether a table's first row is no header: by its cells, or because the user gave its columns by number."""
    named_keys = set(map(key, named_columns))
    for index, cell in enumerate(first.cells[:MAX_COLUMNS]):
        text = as_text(cell)[:200]
        if text and (key(numbered_name(index)) in named_keys or _NOT_A_NAME.search(text)):
            return True
    return False


def _refuse_late_header(rows: list[GridRow], named_columns: Collection[str]) -> None:
    for row in rows:
        if header_score(row.cells, named_columns) >= 2:
            raise QarlError(
                f"{row.place} looks like the header, but the limit is the first {HEADER_WITHIN} rows "
                "that are not empty. Remove the rows above it."
            )


def _column_names(header: GridRow) -> list[str]:
    names = [as_text(cell) for cell in header.cells]
    while not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise QarlError(f"{header.place}: {TOO_WIDE}")
    for index, name in enumerate(names):
        if name and name in names[:index]:
            if is_prompt_name(name) or is_answer_name(name):
                raise QarlError(f"{header.place}: two columns are named {name}. Rename one.")
            names[index] = f"{name} {index + 1}"
    return names


def _by_name(names: list[str], cells: Sequence[Any]) -> dict[str, Any]:
    values = dict.fromkeys(filter(None, names))
    for index, cell in enumerate(cells):
        if index < len(names) and names[index]:
            values[names[index]] = cell
        elif not is_empty(cell):
            values[numbered_name(index)] = cell
    return values


def _width(cells: Sequence[Any]) -> int:
    """How many cells hold anything."""
    return sum(not is_empty(cell) for cell in cells)


def _is_total(row: Row) -> bool:
    for value in row.values.values():
        if not is_empty(value):
            return key(as_text(value)) in ("total", "totals", "grand_total")
    return False
