"""Rows from delimited text. Every cell stays text, so that 025 and 1/2 are never changed."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from qarl.data.column_names import is_answer_name
from qarl.data.readers.grids import HEADER_WITHIN, find_header, is_filled, read_grid
from qarl.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row
from qarl.errors import QarlError

log = logging.getLogger(__name__)


def read_csv(label: str, text: str, named: Collection[str], usual: str) -> list[Row]:
    """`usual` is the separator that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = [line + "\n" for line in text.split("\n")]
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):
        separator, lines[0] = declared[1], "\n"
    else:
        separator = max(usual + ",;\t|", key=lambda candidate: _fit(lines, candidate, named))
    try:
        rows = read_grid(_grid(label, lines, separator, quote='"'), named, delimited=True)
    except QarlError:
        # Many programs write tab-separated text with no quoting, and a cell may then start with a quotation mark.
        if separator != "\t" or len({line.count("\t") for line in lines if "\t" in line or line.strip()}) > 1:
            raise
        rows = read_grid(_grid(label, lines, separator, quote=None), named, delimited=True)
    if separator == ";":
        _warn_of_decimal_commas(rows)
    return rows


def _fit(lines: list[str], separator: str, named: Collection[str]) -> tuple[int, bool, int]:
    """How well a separator explains the top of the file: by known names first, then by rows of even width."""
    top: list[list[str]] = []
    with suppress(csv.Error):
        top.extend(
            islice(filter(is_filled, csv.reader(lines, delimiter=separator, skipinitialspace=True)), HEADER_WITHIN)
        )
    if not top:
        return 0, False, 0
    index, score = find_header(top, named)
    width = len(top[index])
    return score, width > 1, sum(len(cells) == width for cells in top) if width > 1 else 0


def _grid(label: str, lines: list[str], separator: str, quote: str | None) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield f"{label}, line {start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        quotes = "a quoted cell is not closed properly. End it with a double quote, and write any inside it twice."
        raise QarlError(f"{label}, line {start}: {TOO_LARGE if 'limit' in str(error) else quotes}") from None


def _warn_of_decimal_commas(rows: list[Row]) -> None:
    for place, values in rows:
        for name, cell in values.items():
            if is_answer_name(name) and re.fullmatch(r"-?\d[\d. \xa0\u202f]*,\d+", (cell or "").strip()):
                log.warning(
                    "%s: the answer %.40s is kept as written. If its comma is decimal, write a point.", place, cell
                )
                return
