"""Cells that a spreadsheet has changed.

They stay text, and are only a fault where they are the answer.
"""

import re
from typing import Any

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Mrz|Mai|Okt|Dez)"
_SPOILED = re.compile(
    r"(?P<error>#(N/A|N/D|NV|[¡¿]?[A-ZÁÚ][A-ZÁÚ/0_]+[!?])|Err:\d{3})"
    r"|(?P<hashes>#{3,})"
    rf"|(?P<date>\d\d?(-|\. ){_MONTH}(-\d\d)?|{_MONTH}-\d\d)"
)
_CAUSES = {
    "error": "the error of a spreadsheet's formula",
    "hashes": "what a spreadsheet shows in a column that is too narrow",
    "date": "a date, as a spreadsheet makes of a fraction such as 1/2",
}


class SheetDate(str):
    """A workbook's date or time, as text.

    Spreadsheets make these from answers such as 1/2 and 3:4.
    """


class SpoiledCell(str):
    """Text such as `#DIV/0!`, `#####` or `02-Jan`, which a spreadsheet saved in place of a value."""

    @property
    def cause(self) -> str:
        match = _SPOILED.fullmatch(self.strip())
        assert match and match.lastgroup
        return _CAUSES[match.lastgroup]


def mark_if_spoiled(cell: Any) -> Any:
    if isinstance(cell, str) and _SPOILED.fullmatch(cell.strip()):
        return SpoiledCell(cell)
    return cell
