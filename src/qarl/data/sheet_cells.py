"""Cells that a spreadsheet has changed.

They keep their values, and are only a fault where they are the answer.
"""

import re
from typing import Any

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Mrz|Mai|Okt|Dez)"
_CAUSES = {
    r"#(N/A|N/D|NV|[¡¿]?[A-ZÁÚ][A-ZÁÚ/0_]+[!?])|Err:\d{3}": "the error of a spreadsheet's formula",
    r"#{3,}": "what a spreadsheet shows in a column that is too narrow",
    rf"\d\d?(-|\. ){_MONTH}(-\d\d)?|{_MONTH}-\d\d": "a date, as a spreadsheet makes of a fraction such as 1/2",
}
_SPOILED = re.compile("|".join(_CAUSES))
_DECIMAL_COMMA = re.compile(r"-?\d[\d. \xa0\u202f]*,\d+ ?[%€]?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class SheetDate(str):
    """A workbook's date or time, as text.

    Spreadsheets make these from answers such as 1/2 and 3:4.
    """


class SpoiledCell(str):
    """Text such as `#DIV/0!`, `#####` or `02-Jan`, which a spreadsheet saved in place of a value."""

    @property
    def cause(self) -> str:
        return next(cause for pattern, cause in _CAUSES.items() if re.fullmatch(pattern, self.strip()))


class CommaNumber(str):
    """Text such as `0,5`, which may be a decimal or a list."""


class Rounded:
    """A workbook's number or percentage whose format hides some of its digits."""

    shown: str


class RoundedNumber(Rounded, float): ...


class RoundedPercentage(Rounded, str): ...


def mark_as_rounded(value: float | str, shown: str) -> Rounded:
    cell = RoundedPercentage(value) if isinstance(value, str) else RoundedNumber(value)
    cell.shown = shown
    return cell


def mark_if_doubtful(cell: Any, separator: str | None) -> Any:
    text = cell.strip() if isinstance(cell, str) else ""
    if _SPOILED.fullmatch(text):
        return SpoiledCell(cell)
    # Where semicolons separate the cells, 1,200 is as likely to be 1.2.
    if _DECIMAL_COMMA.fullmatch(text) and (separator == ";" or not _THOUSANDS.fullmatch(text)):
        return CommaNumber(cell)
    return cell
