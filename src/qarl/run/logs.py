"""metrics.jsonl, rollouts/ and evaluations/: strict JSON Lines that can be cut back to a step."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qarl.run import files

Row = dict[str, Any]


class Logs:
    def __init__(self, folder: Path) -> None:
        self.metrics_file = folder / "metrics.jsonl"
        self.rollouts_folder = folder / "rollouts"
        self.evaluations_folder = folder / "evaluations"

    def append(self, step: int, metrics: Mapping[str, Any], rollouts: Iterable[Mapping[str, Any]]) -> None:
        """Both are on disk when this returns, so the logs are never behind a checkpoint."""
        _write_step(self.rollouts_folder, step, rollouts)
        with self.metrics_file.open("ab") as file:
            file.write(_line({"step": step, **metrics}).encode())
        files.sync(self.metrics_file)

    def write_evaluation(self, step: int, responses: Iterable[Mapping[str, Any]]) -> None:
        _write_step(self.evaluations_folder, step, responses)

    def evaluation(self, step: int) -> Iterator[Row]:
        return read_rows(self.evaluations_folder / files.step_name(step, ".jsonl"))

    def amend(self, metrics: Mapping[str, Any]) -> None:
        *earlier, last = self.metrics()
        files.write_text(self.metrics_file, "".join(map(_line, [*earlier, {**last, **metrics}])))

    def cut_after(self, step: int) -> None:
        """Drop later steps and a torn last line. This needs no free space."""
        for folder in (self.rollouts_folder, self.evaluations_folder):
            for number, path in files.numbered(folder, ".jsonl").items():
                if number > step:
                    path.unlink()
            files.sweep(folder)
        if not self.metrics_file.exists():
            return
        with self.metrics_file.open("r+b") as file:
            end, last = 0, b"\n"
            for line in file:
                if (row := _parse(line)) and row["step"] <= step:
                    end, last = file.tell(), line
            file.truncate(end)
            if not last.endswith(b"\n"):
                file.seek(0, os.SEEK_END)
                file.write(b"\n")

    def metrics(self) -> Iterator[Row]:
        return read_rows(self.metrics_file)

    def rollout_files(self) -> dict[int, Path]:
        return files.numbered(self.rollouts_folder, ".jsonl")


def read_rows(path: Path) -> Iterator[Row]:
    """The whole lines of a log, which a live run may be writing."""
    try:
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))
    except FileNotFoundError:
        return


def strict(value: Any) -> Any:
    """`value` as plain data, with None in place of NaN and the infinities."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_step(folder: Path, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
    text = "".join(map(_line, rows))
    if text:
        folder.mkdir(exist_ok=True)
        files.write_text(folder / files.step_name(step, ".jsonl"), text)


def _line(row: Mapping[str, Any]) -> str:
    # Escaping all but ASCII keeps a row on one line for every reader: some also split at U+2028.
    return json.dumps(strict(row), allow_nan=False, default=str) + "\n"


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
