"""What a reader is given: a file's bytes, unpacked and within the size limit."""

import gzip
import io
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qarl.data.readers.text import decode_text
from qarl.data.rows import MAX_FILE_BYTES
from qarl.errors import QarlError

_GZIP_SIGNATURE = b"\x1f\x8b"
_CHUNK_BYTES = 2**20


@dataclass
class DataFile:
    label: str
    """The file's name in messages."""
    data: bytes
    suffix: str
    """In lower case, and without `.gz`."""
    named_columns: Collection[str]
    """The columns that the user asked for, which help to find a table's header."""
    sheet: str
    """The workbook's sheet that the user asked for, or nothing."""

    @cached_property
    def text(self) -> str:
        return decode_text(self.label, self.data)


def open_file(label: str, path: Path, named_columns: Collection[str], sheet: str) -> DataFile:
    try:
        data = _read_unpacked(label, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QarlError(f"{label} is a damaged gzip file ({error}). Fetch or compress it again.") from None
    except OSError as error:
        raise QarlError(f"cannot read {label}: {error.strerror}.") from None
    if data.startswith(b"version https://git-lfs"):
        raise QarlError(f"{label} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    unpacked_name = path.name.lower().removesuffix(".gz")
    return DataFile(label, data, Path(unpacked_name).suffix, named_columns, sheet)


def check_size(label: str, num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES >> 30} GiB"
        raise QarlError(f"{label} is over the limit of {limit} for one file, unpacked. Split it.")


def _read_unpacked(label: str, path: Path) -> bytes:
    check_size(label, path.stat().st_size)
    data = io.BytesIO()
    with path.open("rb") as file:
        is_packed = file.peek(2).startswith(_GZIP_SIGNATURE)
        stream = gzip.GzipFile(fileobj=file) if is_packed else file
        # In chunks, so that a small file that unpacks to a huge one is refused early.
        while chunk := stream.read(_CHUNK_BYTES):
            check_size(label, data.tell() + len(chunk))
            data.write(chunk)
    return data.getvalue()
