"""Rows from JSON Lines and JSON, whichever the file turns out to hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

from qarl.data.column_names import is_prompt_name
from qarl.data.rows import TOO_DEEP, Row, make_row
from qarl.errors import QarlError

# Files joined with `cat` have byte-order marks between their rows.
_GAP = re.compile(r"[\s,\ufeff]*")


def read_json(label: str, text: str, one_per_line: bool) -> list[Row]:
    values = list(_values(label, text))
    if len(values) == 1 and not one_per_line and (inner := _rows_inside(values[0][1])):
        return [make_row(f"{label}, row {number}", row) for number, row in enumerate(inner, 1)]
    return [make_row(f"{label}, line {line}", value) for line, value in values]


def _values(label: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level array, with the line that it starts on."""
    decoder = json.JSONDecoder()
    start = end = 0
    line, in_array = 1, False
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if text[start] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
            continue
        if text[start] in "#/`":
            raise QarlError(f"{label}, line {line}: JSON cannot hold comments or Markdown fences. Remove the line.")
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that lacks its closing brace is only found out at the start of the next one.
            inside = error.lineno > line and error.colno > 1
            where = f"line {error.lineno}, column {error.colno}" if inside else f"column {error.colno}"
            cause = (
                f"{error.msg.removesuffix(' at')} at {where}" if inside or error.lineno == line else "it is cut short"
            )
            raise QarlError(f"{label}, line {line}: the row is not valid JSON ({cause}). Mend or remove it.") from None
        except RecursionError:
            raise QarlError(f"{label}, line {line}: {TOO_DEEP}") from None
        except ValueError:
            raise QarlError(f"{label}, line {line}: a number has too many digits. Put it in quotes.") from None
        yield line, value
    if in_array:
        raise QarlError(f"{label}, line {line}: the array has no closing ], so the file is cut short. Save it again.")


def _rows_inside(document: Any) -> list[dict[str, Any]]:
    """The rows of a file that is one object: a wrapped list, a dict of columns, or a dict of rows by id."""
    if not isinstance(document, dict) or not document:
        return []
    parts = list(document.values())
    if not any(map(is_prompt_name, document)):
        if all(isinstance(part, dict) for part in parts) and any(map(is_prompt_name, parts[0])):
            return parts
        lists = [part for part in parts if _is_list_of_rows(part)]
        return lists[0] if len(lists) == 1 else []
    if len(parts) > 1 and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return [{name: column[index] for name, column in document.items()} for index in parts[0]]
    lists = [part for part in parts if _is_list_of_rows(part) and any(map(is_prompt_name, part[0]))]
    return lists[0] if len(lists) == 1 else []


def _is_list_of_rows(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not {"role", "from"} & set(value[0])
    )
