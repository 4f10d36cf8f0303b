"""A row of data from any source: plain JSON values, within stated limits."""

import ast
import base64
import datetime
import json
import math
import numbers
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from qarl.data.new_readings import note_new_reading
from qarl.data.sheet_cells import RoundedNumber
from qarl.errors import QarlError

MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 1_000
MAX_FILE_BYTES = 2**30

TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels. Flatten or remove it."
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}. Remove those that are not needed."

_SURROGATE = re.compile("[\ud800-\udfff]")
_STORED_AS_TEXT = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, PurePath, UUID)
_QUOTED = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
_NUMPY_PRINTED = re.compile(rf"\[(?:{_QUOTED})(?:\s+(?:{_QUOTED}))+\]")
_NUMPY_IN_STRUCT = re.compile(rf"(?<=': )array\((\[(?:{_QUOTED}|[-\d.,\s])*+\])(?:,\s+dtype=\w+)?\)")


class Row(NamedTuple):
    place: str
    """Where the user finds it, such as `train.csv, line 3`."""
    values: dict[str, Any]


def make_row(place: str, values: Any) -> Row:
    """Check a row and make its values plain, so that it can be fingerprinted, saved and sent to a worker."""
    if not isinstance(values, Mapping):
        raise QarlError(
            f'{place}: a row needs named columns, like {{"prompt": ..., "answer": ...}}, but this is {values!r:.60}.'
        )
    # What is left of the row's limit. Any value but text counts as one character.
    room = MAX_ROW_CHARACTERS

    def plain(value: Any, depth: int) -> Any:
        nonlocal room
        room -= len(value) if isinstance(value, str | bytes) and value else 1
        if room < 0:
            raise QarlError(f"{place}: {TOO_LARGE}")
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise QarlError(f"{place}: the text holds half of a Unicode surrogate pair. Mend or remove the row.")
            return value
        if value is None or isinstance(value, int | RoundedNumber):
            return value
        if isinstance(value, float):
            return None if math.isnan(value) else float(value)
        if depth > MAX_DEPTH:
            raise QarlError(f"{place}: {TOO_DEEP}")
        if isinstance(value, Mapping):
            return {plain(str(name), depth): plain(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        return plain(_from_other_type(place, value), depth + 1)

    return Row(place, plain(values, 1))


def _from_other_type(place: str, value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, _STORED_AS_TEXT):
        return str(value)
    raise QarlError(
        f"{place}: a column holds a {type(value).__name__}. Drop it, or turn it into text, numbers, lists or dicts."
    )


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def as_text(value: Any) -> str:
    """A value as a person would write it: 27.0 is 27, and 1e-07 is 0.0000001."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def as_lines(value: Any) -> str:
    """A passage or a table as text, with a line for each paragraph or row."""
    if isinstance(value, dict):
        return _struct_as_lines(value)
    if not isinstance(value, list):
        return as_text(value)
    lines = []
    if value and all(isinstance(item, dict) and item.keys() == value[0].keys() for item in value):
        lines.append(" | ".join(value[0]))
        value = [[item[name] for name in value[0]] for item in value]
    for item in value:
        if isinstance(item, list):
            lines.append(" | ".join(map(as_text, item)))
        else:
            lines.append(item if isinstance(item, str) else as_text(item))
    return "\n".join(lines).strip()


def _struct_as_lines(struct: dict[str, Any]) -> str:
    lines = []
    for name, item in struct.items():
        if is_empty(item):
            continue
        if isinstance(item, list) and not isinstance(item[0], list | dict):
            item = [item]  # A header, or one column's cells, takes one line.
        text = as_lines(item)
        lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
    return "\n".join(lines)


def unpack(value: Any) -> Any:
    """The list or dict that a cell spells out in JSON, or as pandas or NumPy writes it. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    text = value.strip()
    if _NUMPY_PRINTED.fullmatch(text):
        # Python would read ['a' 'b'] as one text.
        note_new_reading("A list that is written without commas, as NumPy prints one, is now read as that list.")
        text = "[" + ", ".join(re.findall(_QUOTED, text)) + "]"
    elif _NUMPY_IN_STRUCT.search(text):
        note_new_reading("A struct that holds NumPy's array(...) is now read as that struct.")
        text = _NUMPY_IN_STRUCT.sub(r"\1", text)
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as \s.
                parsed = parse(text)
            return make_row("", {"cell": parsed}).values["cell"]
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value
