"""The problems of a run: its data settings, and loading what they name."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import field_validator

from qarl.data.columns import Table
from qarl.data.held_out import HELD_OUT, split
from qarl.data.problems import make_problems
from qarl.data.sources import Source, absolute, is_builtin, label_of, read_rows, set_names
from qarl.errors import QarlError
from qarl.records import Problem
from qarl.settings import Incidental, Settings

log = logging.getLogger(__name__)


class DataSettings(Settings):
    data: list[Any] = []  # noqa: RUF012
    """Required. The problems to train on: files, hub data sets as OWNER/NAME:CONFIG:SPLIT, or `arithmetic`."""
    eval_data: Annotated[list[Any], Incidental] = []  # noqa: RUF012
    """The problems to evaluate on, each set apart. `held-out` is a part of --data; `arithmetic` is its test split."""
    prompt_column: list[str] = []  # noqa: RUF012
    """The column that holds the prompt, when it cannot be inferred. Several are joined, a line each."""
    answer_column: str | None = None
    """The column that holds the answer, when it cannot be inferred. COLUMN.FIELD names a field inside one."""

    @field_validator("data", "eval_data", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> list[Source]:
        if value is None:
            return []
        # A list of rows is one source. A DatasetDict is a mapping too, but is no row.
        several = isinstance(value, list | tuple) and not any(map(_is_row, value))
        sources: list[Source] = []
        for source in value if several else [value]:
            if not isinstance(source, os.PathLike | Iterable):
                raise ValueError("give a path, a hub name, a Dataset or a list of dicts")
            if isinstance(source, os.PathLike):
                source = os.fspath(source)
            sources.append(list(source) if isinstance(source, Iterator) else source)
        return sources

    @field_validator("prompt_column", mode="before")
    @classmethod
    def _as_columns(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not any(hasattr(item, "features") for item in value.values())


@dataclass(frozen=True)
class ProblemSet:
    name: str
    problems: list[Problem]
    held_out: list[Problem] = field(default_factory=list)
    """What `--eval-data held-out` took from the training data."""

    def __len__(self) -> int:
        return len(self.problems)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.problems)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the prompts, answers and other columns, in order. The file's name and encoding play no part."""
        digest = hashlib.sha256()
        for problem in self.problems:
            digest.update(json.dumps([problem.prompt, problem.answer, problem.columns], sort_keys=True).encode())
        return digest.hexdigest()


def load_training(settings: DataSettings, need_answer: bool = True) -> ProblemSet:
    """The problems of every source in `data`, one after another, less any that are held out."""
    if not settings.data:
        raise QarlError("--data is required, and cannot be empty. Give a file, a hub data set, or arithmetic.")
    problems = [problem for each in _load(settings, settings.data, need_answer, held_out=False) for problem in each]
    if not any(map(_is_held_out, settings.eval_data)):
        return ProblemSet("training data", problems)
    kept, held_out = split(problems)
    repeats = len(problems) - len(kept) - len(held_out)
    log.info("%d problems to train on, %d held out, %d repeats removed.", len(kept), len(held_out), repeats)
    return ProblemSet("training data", kept, held_out)


def load_evaluation(
    settings: DataSettings, need_answer: bool = True, training: ProblemSet | None = None
) -> dict[str, ProblemSet]:
    """A set for each source in `eval_data`, by name. Without `training`, a held-out set costs a reading of `data`."""
    named = [source for source in settings.eval_data if not _is_held_out(source)]
    if len(named) < len(settings.eval_data) and training is None:
        if not settings.data:
            raise QarlError(
                f"{HELD_OUT} is a part of a run's training data. Give a run folder and no column flags, or name files."
            )
        training = load_training(settings, need_answer)
    loaded = iter(_load(settings, named, need_answer, held_out=True))
    return {
        name: ProblemSet(name, training.held_out if training and _is_held_out(source) else next(loaded))
        for name, source in zip(set_names(settings.eval_data), settings.eval_data, strict=True)
    }


def _is_held_out(source: Source) -> bool:
    return isinstance(source, str) and source == HELD_OUT


def _load(settings: DataSettings, sources: Sequence[Source], need_answer: bool, held_out: bool) -> list[list[Problem]]:
    answer = [settings.answer_column] if settings.answer_column else []
    named = [*settings.prompt_column, *answer]
    tables = [Table(label_of(source, held_out), read_rows(source, held_out, named)) for source in sources]
    for table in tables:
        if not table.rows:
            raise QarlError(f"{table.label} has no rows. It needs a prompt and an answer for each problem.")
    # Sets name their columns differently, so a named column is used where it exists. To exist nowhere is a mistake.
    own = [table for source, table in zip(sources, tables, strict=True) if not is_builtin(source)]
    if own and not (held_out and not all(map(is_builtin, settings.data))):
        for name in named:
            if not any(table.has(name) for table in own):
                raise own[0].lacks(f"column {name}", f"Check --{'answer' if name in answer else 'prompt'}-column.")
    return [
        make_problems(
            table,
            settings.prompt_column if all(map(table.has, settings.prompt_column)) else [],
            settings.answer_column if all(map(table.has, answer)) else None,
            need_answer,
        )
        for table in tables
    ]


def save_sources(settings: DataSettings, folder: Path) -> dict[str, list[str]]:
    """`data` and `eval_data` as text that repeats the run from any folder. Rows in memory are written under `folder`.

    A saved file's path holds a hash of its rows, so changed rows never overwrite those of an earlier start.
    """
    train = [_saved(source, "train", folder, held_out=False) for source in settings.data]
    named = zip(settings.eval_data, set_names(settings.eval_data), strict=True)
    return {"data": train, "eval_data": [_saved(source, name, folder, held_out=True) for source, name in named]}


def _saved(source: Source, name: str, folder: Path, held_out: bool) -> str:
    if isinstance(source, str):
        return source if held_out and source == HELD_OUT else absolute(source)
    rows = [row.values for row in read_rows(source, held_out)]
    data = "".join(json.dumps(values, ensure_ascii=False) + "\n" for values in rows).encode()
    path = folder.absolute() / hashlib.sha256(data).hexdigest()[:12] / f"{name}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(data)
        partial.replace(path)
    return str(path)
