"""Rows from an Excel workbook, with each cell as its author sees it."""

import datetime
import decimal
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

from qarl.data.readers.data_file import DataFile, check_size
from qarl.data.readers.grids import HEADER_WITHIN, GridRow, filled_rows, header_score, read_grid
from qarl.data.rows import MAX_COLUMNS, Row, as_text
from qarl.data.sheet_cells import SheetDate, mark_as_rounded
from qarl.errors import QarlError

_ZIP_SIGNATURE = b"PK\x03\x04"
_OLD_EXCEL_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MAX_SHEET_ROWS = 2**20
"""As many as Excel allows."""


def is_excel(file: DataFile) -> bool:
    return file.data.startswith((_ZIP_SIGNATURE, _OLD_EXCEL_SIGNATURE))


def read_excel(file: DataFile) -> list[Row]:
    """Read the named sheet, or else the one whose header names the most known columns."""
    import openpyxl

    if file.data.startswith(_OLD_EXCEL_SIGNATURE):
        raise QarlError(f"{file.label} is an old or password-protected Excel file. Save it as plain .xlsx or as CSV.")
    try:
        members = zipfile.ZipFile(io.BytesIO(file.data)).infolist()
        check_size(file.label, sum(member.file_size for member in members))
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(file.data), read_only=True, data_only=True)
            choose = _named_sheet if file.sheet else _likeliest_sheet
            grid = _grid(file, choose(file, book.worksheets))
            return read_grid(grid, file.named_columns, separator=None)
    except QarlError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, zlib, the XML parser or openpyxl itself.
        raise QarlError(
            f"{file.label} is not a readable workbook ({error!s:.200}). Save it again as .xlsx or CSV."
        ) from None


def _named_sheet(file: DataFile, sheets: list[Any]) -> Any:
    for sheet in sheets:
        if sheet.title.casefold() == file.sheet.casefold():
            return sheet
    raise QarlError(f"{file.label} has no sheet {file.sheet} (it has: {_titles(sheets)}).")


def _likeliest_sheet(file: DataFile, sheets: list[Any]) -> Any:
    ranks = {}
    for sheet in sheets:
        top = list(islice(filled_rows(_grid(file, sheet)), HEADER_WITHIN))
        score = max((header_score(row.cells, file.named_columns) for row in top), default=0)
        ranks[sheet] = (len(top) > 1, sheet.sheet_state == "visible", score)
    best_rank = max(ranks.values())
    best = [sheet for sheet in sheets if ranks[sheet] == best_rank]
    has_rows = best_rank[0]
    if len(best) > 1 and has_rows:
        raise QarlError(
            f"several sheets of {file.label} could hold the problems: {_titles(best)}. "
            f"Name one: {file.label}:{best[0].title}"
        )
    return best[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(sheet.title for sheet in sheets)


def _grid(file: DataFile, sheet: Any) -> Iterator[GridRow]:
    sheet.reset_dimensions()  # The size that a sheet declares is often wrong.
    for number, cells in enumerate(islice(sheet.iter_rows(), _MAX_SHEET_ROWS), 1):
        place = f"{file.label}, sheet {sheet.title}, row {number}"
        yield GridRow(place, [_value(cell) for cell in cells[: MAX_COLUMNS + 1]])


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None or cell.data_type == "e":  # An error, such as #DIV/0!
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return SheetDate(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return value
    number_format = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")  # Without its literal text.
    typed = _as_typed(value, number_format)
    shown = _shown_if_rounded(value, number_format)
    return mark_as_rounded(typed, shown) if shown else typed


def _as_typed(number: float, number_format: str) -> float | str:
    """Typing 50%, 1/3 or 025 stores a bare number, and only the cell's format tells what was meant."""
    if "%" in number_format:
        return as_text(_to_15_digits(number * 100)) + "%"
    if "?/" in number_format:
        fraction = Fraction(number).limit_denominator(9999)
        if _to_15_digits(float(fraction)) == _to_15_digits(number):
            return str(fraction)
    if re.fullmatch("00+", number_format) and number == int(number):
        return str(int(number)).zfill(len(number_format))
    return _to_15_digits(number)


def _shown_if_rounded(value: float, number_format: str) -> str | None:
    """The number that a cell shows, if its format hides some of the digits."""
    # Not in a locale, as in [$-409]
    digits = re.search(r"0+(?:\.([0#]+))?(E?)(?![^[]*\])", number_format)
    if not digits or isinstance(value, int):
        return None
    decimals = len(digits[1] or "")
    percent = "%" if "%" in number_format else ""
    number = _to_15_digits(value * 100 if percent else value)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        shown = format(decimal.Decimal(repr(number)), f".{decimals}{digits[2] or 'f'}")
    return None if float(shown) == number else shown + percent


def _to_15_digits(number: float) -> float:
    """Excel shows 15 digits, so a formula's 0.30000000000000004 is 0.3."""
    return number if isinstance(number, int) else float(f"{number:.15g}")
