"""Rows from a Parquet file."""

from qarl.data.readers.data_file import DataFile
from qarl.data.rows import Row, make_row
from qarl.errors import QarlError

# Small, so that a row over the limit is refused before many like it are unpacked.
_BATCH_ROWS = 64


def is_parquet(file: DataFile) -> bool:
    return file.data.startswith(b"PAR1")


def read_parquet(file: DataFile) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    rows: list[Row] = []
    try:
        parquet = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.data))
        for batch in parquet.iter_batches(batch_size=_BATCH_ROWS):
            for values in batch.to_pylist():
                rows.append(make_row(f"{file.label}, row {len(rows) + 1}", values))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise QarlError(
            f"{file.label} is not a readable Parquet file ({error!s:.200}). Fetch or write it again."
        ) from None
    return rows
