"""The table of file formats. A new format is a reader in this folder and a row in `FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

from qarl.data.readers.csv_rows import read_csv
from qarl.data.readers.data_file import DataFile
from qarl.data.readers.excel_rows import is_excel, read_excel
from qarl.data.readers.json_rows import is_json, read_json
from qarl.data.readers.parquet_rows import is_parquet, read_parquet
from qarl.data.rows import Row
from qarl.errors import QarlError


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    """A name that ends in one of these is a file's, and is never looked up on the hub."""
    recognizes: Callable[[DataFile], bool]
    read: Callable[[DataFile], list[Row]]


# The first format that recognizes a file reads it.
# Any text can be delimited text, so that comes last.
FORMATS = (
    Format((".xlsx", ".xlsm", ".xls"), is_excel, read_excel),
    Format((".parquet",), is_parquet, read_parquet),
    Format((".jsonl", ".ndjson", ".json"), is_json, read_json),
    Format((".csv", ".tsv", ".txt"), lambda file: True, read_csv),
)


def read_file(file: DataFile) -> list[Row]:
    if file.sheet and not is_excel(file):
        raise QarlError(f"{file.label} is not a workbook, so it has no sheet {file.sheet}. Leave out :{file.sheet}.")
    file_format = next(each for each in FORMATS if each.recognizes(file))
    return file_format.read(file)


def has_file_suffix(name: str) -> bool:
    name = name.lower()
    return name.endswith(".gz") or any(name.endswith(each.suffixes) for each in FORMATS)
