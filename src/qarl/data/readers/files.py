"""Open a data file, and tell its compression, format and encoding from what it holds."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO

from qarl.data.readers.csv_rows import read_csv
from qarl.data.readers.excel_rows import read_excel
from qarl.data.readers.json_rows import read_json
from qarl.data.rows import MAX_FILE_BYTES, Row, make_row
from qarl.errors import QarlError

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm", ".xls", ".gz")
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or .xlsx"

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x00\x81\x8d\x8f\x90\x9d]")


def read_file(label: str, path: Path, named: Collection[str], sheet: str = "") -> list[Row]:
    """`named` are the columns that the user asked for, which help to find a table's header."""
    data = _read_bytes(label, path)
    if data.startswith(b"PK\x03\x04"):
        return read_excel(label, data, named, sheet)
    if sheet:
        raise QarlError(f"{label} is not a workbook, so it has no sheet {sheet}. Leave out :{sheet}.")
    if data.startswith(b"PAR1"):
        return _read_parquet(label, data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise QarlError(f"{label} is an old or password-protected Excel file. Save it as plain .xlsx or as CSV.")
    text = _decode(label, data).replace("\r\n", "\n").replace("\r", "\n")
    del data
    if text.startswith("version https://git-lfs"):
        raise QarlError(f"{label} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return read_json(label, text, one_per_line=suffix in (".jsonl", ".ndjson"))
    return read_csv(label, text, named, "\t" if suffix == ".tsv" else ",")


def _read_bytes(label: str, path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(label)
        with path.open("rb") as file:
            return _read_within_limit(label, gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QarlError(f"{label} is a damaged gzip file ({error}). Fetch or compress it again.") from None
    except OSError as error:
        raise QarlError(f"cannot read {label}: {error.strerror}.") from None


def _read_within_limit(label: str, file: IO[bytes] | gzip.GzipFile) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(2**20):
        if data.tell() + len(chunk) > MAX_FILE_BYTES:
            raise _too_large(label)
        data.write(chunk)
    return data.getvalue()


def _too_large(label: str) -> QarlError:
    return QarlError(f"{label} is over the limit of {MAX_FILE_BYTES >> 30} GiB for one file, unpacked. Split it.")


def _decode(label: str, data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None:
        head = data[:200]
        even, odd = head[::2].count(0), head[1::2].count(0)
        encoding = "utf-8" if max(even, odd) <= len(head) // 8 else "utf-16-le" if odd > even else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
    # Western text from Windows has few accents in a row. Other code pages cannot be told apart, so they are refused.
    if encoding == "utf-8" and data.decode("utf-8", "ignore").isascii() and not _NOT_WESTERN.search(data):
        log.warning("%s is not UTF-8, and is read as Windows-1252. Check the text on line %d.", label, line)
        return data.decode("cp1252")
    raise QarlError(f"{label}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as {FORMATS}, in UTF-8.")


def _read_parquet(label: str, data: bytes) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    rows: list[Row] = []
    try:
        # Small batches, so that a row over the limit is refused before many like it are unpacked.
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=64):
            for values in batch.to_pylist():
                rows.append(make_row(f"{label}, row {len(rows) + 1}", values))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise QarlError(f"{label} is not a readable Parquet file ({error!s:.200}). Fetch or write it again.") from None
    return rows
