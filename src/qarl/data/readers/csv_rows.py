"""Rows from delimited text. Every cell stays text, so that 025 and 1/2 are never changed."""

import csv
import re
from collections.abc import Collection, Iterator

import clevercsv

from qarl.data.column_names import UNITS
from qarl.data.new_readings import note_new_reading
from qarl.data.readers.data_file import DataFile
from qarl.data.readers.grids import GridRow, header_score, read_grid
from qarl.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row
from qarl.errors import QarlError

_SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
"""Excel's way to name the separator, on the first line."""
_PROSE_PUNCTUATION = re.compile(r"[,;|] ")

# The sniffer is slow, so it gets only a sample from the top of the file.
_TOP_LINES = 200
_SAMPLE_CHARACTERS = 100_000


def read_csv(file: DataFile) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = [line + "\n" for line in file.text.split("\n")]
    if declared := _DECLARED_SEPARATOR.fullmatch(lines[0]):
        separator = declared[1]
        lines[0] = "\n"
    else:
        separator = _sniff_separator(file, lines)
    try:
        return read_grid(_grid(file, lines, separator, quote='"'), file.named_columns, separator)
    except QarlError:
        if separator != "\t" or not _has_even_tabs(lines):
            raise
        # TSV proper has no quoting, so a problem may well start with a quotation mark.
        return read_grid(_grid(file, lines, separator, quote=None), file.named_columns, separator)


def _sniff_separator(file: DataFile, lines: list[str]) -> str:
    top = "".join(lines[:_TOP_LINES])[:_SAMPLE_CHARACTERS]
    # The commas and bars of prose mislead the sniffer, so it gets the header alone if there is one.
    sample = _header_line(top, file.named_columns) or _PROSE_PUNCTUATION.sub("", top)
    dialect = clevercsv.Sniffer().detect(sample, delimiters=_SEPARATORS)
    usual = "\t" if file.suffix == ".tsv" else ","
    return (dialect and dialect.delimiter) or usual  # A table of one column shows no separator.


def _header_line(top: str, named_columns: Collection[str]) -> str:
    """The line that names the most known columns, without their units.

    Empty if no line names one.
    """
    # A quoted problem may hold a table with a header of its own.
    one_line_cells = re.sub(r'"[^"]*"', lambda quoted: '""' if "\n" in quoted[0] else quoted[0], top)
    best_line = ""
    best_rank = (0, True)
    for line in one_line_cells.split("\n"):
        line = UNITS.sub("", line)
        names = re.split(f"[{_SEPARATORS}]", line)
        rank = (header_score(names, named_columns), len(names) > 1)
        if rank > best_rank:
            best_line, best_rank = line + "\n", rank
    return best_line


def _has_even_tabs(lines: list[str]) -> bool:
    tab_counts = {line.count("\t") for line in lines if "\t" in line or line.strip()}
    return len(tab_counts) == 1


def _grid(file: DataFile, lines: list[str], separator: str, quote: str | None) -> Iterator[GridRow]:
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    start = 0
    is_padded = None  # Not known until the header is reached.
    try:
        for cells in reader:
            row_text = "".join(lines[start : reader.line_num])
            # Spaces that the header has too only line up the columns.
            if is_padded is None and header_score(cells, file.named_columns):
                is_padded = separator + " " in row_text
            if not is_padded and "  " in row_text:
                unstripped = csv.reader(lines[start : reader.line_num], delimiter=separator, quotechar=quote)
                _restore_indentation(cells, next(unstripped))
            yield GridRow(f"{file.label}, line {start + 1}", cells)
            start = reader.line_num
    except csv.Error as error:
        bad_quotes = "a quoted cell is not closed properly. End it with a double quote, and write any inside it twice."
        cause = TOO_LARGE if "limit" in str(error) else bad_quotes
        raise QarlError(f"{file.label}, line {start + 1}: {cause}") from None


def _restore_indentation(cells: list[str], unstripped: list[str]) -> None:
    """One space before a cell is only style, but more are the indentation of code."""
    for index, (cell, whole) in enumerate(zip(cells, unstripped, strict=False)):
        if cell and whole != cell and whole.startswith("  ") and whole.lstrip(" ") == cell:
            cells[index] = whole
            note_new_reading("An unquoted cell now keeps its indentation.")
