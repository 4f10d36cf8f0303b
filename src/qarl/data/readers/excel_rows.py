"""Rows from an Excel workbook, with each cell as its author sees it."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

from qarl.data.readers.grids import HEADER_WITHIN, find_header, is_filled, read_grid
from qarl.data.rows import MAX_COLUMNS, MAX_FILE_BYTES, Row, SheetDate, as_text
from qarl.errors import QarlError

_SHEET_ROWS = 2**20
"""As many as Excel allows."""


def read_excel(label: str, data: bytes, named: Collection[str], sheet: str) -> list[Row]:
    """Read the named sheet, or else the one whose header names the most known columns."""
    import openpyxl

    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_FILE_BYTES:
            raise QarlError(f"{label} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return read_grid(_grid(label, _choose(label, book.worksheets, named, sheet)), named, delimited=False)
    except QarlError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, zlib, the XML parser or openpyxl itself.
        raise QarlError(
            f"{label} is not a readable workbook ({error!s:.200}). Save it again as .xlsx or CSV."
        ) from None


def _choose(label: str, sheets: list[Any], named: Collection[str], wanted: str) -> Any:
    if wanted:
        best = [sheet for sheet in sheets if sheet.title.casefold() == wanted.casefold()]
        if not best:
            raise QarlError(f"{label} has no sheet {wanted} (it has: {', '.join(sheet.title for sheet in sheets)}).")
        return best[0]
    scores = {}
    for sheet in sheets:
        top = list(islice(filter(is_filled, (cells for _, cells in _grid(label, sheet))), HEADER_WITHIN))
        scores[sheet] = (len(top) > 1, sheet.sheet_state == "visible", find_header(top, named)[1])
    highest = max(scores.values())
    best = [sheet for sheet in sheets if scores[sheet] == highest]
    if len(best) > 1 and highest[0]:
        titles = ", ".join(sheet.title for sheet in best)
        raise QarlError(
            f"several sheets of {label} could hold the problems: {titles}. Name one: {label}:{best[0].title}"
        )
    return best[0]


def _grid(label: str, sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    # The size that a sheet declares is often wrong.
    sheet.reset_dimensions()
    for number, cells in enumerate(islice(sheet.iter_rows(), _SHEET_ROWS), 1):
        if cells:
            yield f"{label}, sheet {sheet.title}, row {number}", [_shown(cell) for cell in cells[: MAX_COLUMNS + 1]]


def _shown(cell: Any) -> Any:
    value = cell.value
    if value is None or cell.data_type == "e":
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return SheetDate(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return value
    # Typing 50%, 1/3 or 025 stores a bare number, and only the cell's format tells what was meant.
    style = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
    if "%" in style:
        return as_text(_rounded(value * 100)) + "%"
    if "?/" in style and _rounded(float(fraction := Fraction(value).limit_denominator(9999))) == _rounded(value):
        return str(fraction)
    if re.fullmatch("00+", style) and value == int(value):
        return str(int(value)).zfill(len(style))
    return _rounded(value)


def _rounded(number: float) -> float:
    """Excel shows 15 digits, so a formula's 0.30000000000000004 is 0.3."""
    return number if isinstance(number, int) else float(f"{number:.15g}")
