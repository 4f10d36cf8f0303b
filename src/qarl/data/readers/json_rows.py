"""Rows from JSON Lines and JSON.

The parser is the strict one on purpose. JSON5 parsers read "\\sqrt" as "sqrt", and repairing ones accept a row that
was cut short. Both would change a problem without a word.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from qarl.data.column_names import is_prompt_name
from qarl.data.readers.data_file import DataFile
from qarl.data.rows import TOO_DEEP, Row, make_row
from qarl.errors import QarlError

_JSON_LINES = (".jsonl", ".ndjson")

# A row starts at anything but an array's punctuation, or the byte-order
# mark of a file joined on with `cat`.
_ROW_START = re.compile(r"[^\s,\[\]\ufeff]")


def is_json(file: DataFile) -> bool:
    if file.suffix in (*_JSON_LINES, ".json"):
        return True
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', file.text))


def read_json(file: DataFile) -> list[Row]:
    values = list(_values(file.label, file.text))
    if len(values) == 1 and file.suffix not in _JSON_LINES:
        _, document = values[0]
        if rows := _rows_inside(document):
            return [make_row(f"{file.label}, row {number}", row) for number, row in enumerate(rows, 1)]
    return [make_row(place, value) for place, value in values]


def _values(label: str, text: str) -> Iterator[tuple[str, Any]]:
    """The place and value of each row, whether the rows follow each other or are an array's items."""
    decoder = json.JSONDecoder()
    start = end = open_arrays = 0
    line = 1
    while found := _ROW_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        open_arrays += text.count("[", end, start) - text.count("]", end, start)
        place = f"{label}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise QarlError(f"{place}: {_explain(error, text[start], line)}") from None
        yield place, value
    if open_arrays > text.count("]", end):
        raise QarlError(f"{label}, line {line}: the array has no closing ], so the file is cut short. Save it again.")


def _explain(error: Exception, first_character: str, line: int) -> str:
    """Why the row that starts on `line` was not parsed, and the remedy."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes."
    if first_character in "#/`":
        return "JSON cannot hold comments or Markdown fences. Remove the line."
    cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    # A row that lacks its closing brace is only found out at the start of the next one.
    if error.lineno > line and error.colno == 1:
        cause = "it is cut short"
    return f"the row is not valid JSON ({cause}). Mend or remove it."


def _rows_inside(document: Any) -> list[dict[str, Any]]:
    """The rows of a file that is one object. There are none if the object is itself a row."""
    if not isinstance(document, dict) or not document:
        return []
    parts = list(document.values())
    all_dicts = all(isinstance(part, dict) for part in parts)
    row_lists = list(filter(_is_list_of_rows, parts))
    if _names_a_prompt(document):
        # {"question": [...], "answer": [...]}
        all_lists = all(isinstance(part, list) for part in parts)
        if all_lists and len(parts) > 1 and len(set(map(len, parts))) == 1:
            return _transpose(document, list(range(len(parts[0]))))
        # {"question": {"0": ...}, "answer": {"0": ...}}, as pandas writes
        if all_dicts and all(part.keys() == parts[0].keys() for part in parts):
            return _transpose(document, list(parts[0]))
        row_lists = [rows for rows in row_lists if _names_a_prompt(rows[0])]
    elif all_dicts and _names_a_prompt(parts[0]):
        # {"id 1": {"question": ...}, "id 2": {"question": ...}}
        return parts
    # {"version": 1, "examples": [...]}
    return row_lists[0] if len(row_lists) == 1 else []


def _transpose(columns: dict[str, Any], indices: list[Any]) -> list[dict[str, Any]]:
    rows = []
    for index in indices:
        rows.append({name: column[index] for name, column in columns.items()})
    return rows


def _names_a_prompt(fields: dict[str, Any]) -> bool:
    return any(map(is_prompt_name, fields))


def _is_list_of_rows(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    is_chat = "role" in value[0] or "from" in value[0]
    return not is_chat
