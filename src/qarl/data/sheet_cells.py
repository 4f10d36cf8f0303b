"""Cells that a spreadsheet has changed.

They stay text, and are only a fault where they are the answer.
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


class SheetDate(str):
    """A workbook's date or time, as text.

    Spreadsheets make these from answers such as 1/2 and 3:4.
    """


class SpoiledCell(str):
    """Text such as `#DIV/0!`, `#####` or `02-Jan`, which a spreadsheet saved in place of a value."""

    @property
    def cause(self) -> str:
        return next(cause for pattern, cause in _CAUSES.items() if re.fullmatch(pattern, self.strip()))


def mark_if_spoiled(cell: Any) -> Any:
    if isinstance(cell, str) and _SPOILED.fullmatch(cell.strip()):
        return SpoiledCell(cell)
    return cell
