"""Rows from a grid of cells, as people lay one out: with titles, gaps and totals around the table."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from typing import Any

from qarl.data.column_names import core, is_answer_name, is_prompt_name, key
from qarl.data.rows import MAX_COLUMNS, TOO_WIDE, Row, as_text, is_empty, make_row
from qarl.errors import QarlError

log = logging.getLogger(__name__)

HEADER_WITHIN = 50
"""The header is among this many first rows that are not empty."""


def is_filled(cells: Sequence[Any]) -> bool:
    return not all(map(is_empty, cells))


def find_header(top: Sequence[Sequence[Any]], named: Collection[str]) -> tuple[int, int]:
    """The index of the header among the top rows, and a score: how many kinds of known column it names."""
    wanted = set(map(key, named))
    widths = [sum(not is_empty(cell) for cell in cells) for cells in top]
    scores = []
    for cells in top:
        names = [cell for cell in cells[:MAX_COLUMNS] if isinstance(cell, str)]
        given = len(wanted.intersection(map(key, names)))
        # One-letter names count only together, since they are also the answers of multiple-choice rows.
        words = names if {"q", "a"} <= set(map(key, names)) else [name for name in names if len(core(name)) > 1]
        scores.append(2 * given + any(map(is_prompt_name, words)) + any(map(is_answer_name, words)))
    if not top:
        return 0, 0
    usual = Counter(widths).most_common(1)[0][0]
    best = max(range(len(top)), key=lambda index: (scores[index], widths[index] >= usual))
    return best, scores[best]


def read_grid(grid: Iterable[tuple[str, Sequence[Any]]], named: Collection[str], *, delimited: bool) -> list[Row]:
    """`grid` gives each row's place and cells. In delimited text, a cell beyond the header means a broken row."""
    filled = ((place, cells) for place, cells in grid if is_filled(cells))
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        return []
    index, _ = find_header([cells for _, cells in top], named)
    header_place, header = top[index]
    if index:
        log.info("%s is the header; what is above it is left out", header_place)
    names = _names(header_place, header)
    rows, short = [], []
    for place, cells in chain(top[index + 1 :], filled):
        if cells == header:
            continue
        if delimited and is_filled(cells[len(names) :]):
            raise QarlError(
                f"{place}: the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put double quotes around text that holds the separator."
            )
        if delimited and len(cells) < len(names):
            short.append(place)
        values = dict.fromkeys(filter(None, names))
        for column, cell in enumerate(cells):
            if column < len(names) and names[column]:
                values[names[column]] = cell
            elif not is_empty(cell):
                values[f"column {column + 1}"] = cell
        rows.append(make_row(place, values))
    if short:
        log.warning(
            "%s has fewer cells than the header (such rows: %d). Check that none is missing.", short[0], len(short)
        )
    if rows and _is_total(rows[-1]):
        log.info("%s is a total, and is left out", rows.pop().place)
    return rows


def _names(place: str, header: Sequence[Any]) -> list[str]:
    names = [as_text(cell) for cell in header]
    while not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise QarlError(f"{place}: {TOO_WIDE}")
    for column, name in enumerate(names):
        if name and name in names[:column]:
            if is_prompt_name(name) or is_answer_name(name):
                raise QarlError(f"{place}: two columns are named {name}. Rename one.")
            names[column] = f"{name} {column + 1}"
    return names


def _is_total(row: Row) -> bool:
    first = next((value for value in row.values.values() if not is_empty(value)), "")
    return key(as_text(first)) in ("total", "totals", "grand_total")
