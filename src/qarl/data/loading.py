"""Load the problems that a run's data settings name."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qarl.data.conversations import make_conversations
from qarl.data.held_out import HELD_OUT, split
from qarl.data.new_readings import collect_new_readings
from qarl.data.problems import make_problems
from qarl.data.settings import DataSettings
from qarl.data.sources import Source, absolute, is_builtin, label_of, read_rows, set_names
from qarl.data.table import Table
from qarl.errors import QarlError
from qarl.records import Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProblemSet:
    name: str
    problems: list[Problem]
    held_out: list[Problem] = field(default_factory=list)
    """What `--eval-data held-out` took from the training data."""
    new_readings: list[str] = field(default_factory=list, compare=False)
    """A sentence for each rule that reads the training data otherwise than qarl 0.1.0 did."""

    def __len__(self) -> int:
        return len(self.problems)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.problems)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the prompts, answers and other columns, in order.

        The file's name and encoding play no part.
        """
        digest = hashlib.sha256()
        for problem in self.problems:
            content = [problem.prompt, problem.answer, problem.columns]
            digest.update(json.dumps(content, sort_keys=True).encode())
        return digest.hexdigest()


def load_training(
    settings: DataSettings,
    need_answer: bool = True,
    *,
    resuming: bool = False,
    supervised: bool = False,
    keep_repeats: bool = False,
) -> ProblemSet:
    """The problems of every source in `data`, one after another, less any that are held out.

    When `resuming`, a set that needs a reward of its own gets a warning and not a refusal, so that its run can go on.
    When `supervised`, each problem is a `Conversation`.
    Holding out drops repeats of a question, unless `keep_repeats`: to an environment, such rows are different games.
    """
    if not settings.data:
        raise QarlError("--data is required, and cannot be empty. Give a file, a hub data set, or arithmetic.")
    problems = []
    with collect_new_readings() as new_readings:
        for table in _read_tables(settings, settings.data, supervised, held_out=False):
            problems.extend(_problems_of(table, settings, need_answer, resuming, supervised))
    if not any(map(_is_held_out, settings.eval_data)):
        return ProblemSet("training data", problems, new_readings=new_readings)
    kept, held_out = split(problems, keep_repeats or supervised)
    num_repeats = len(problems) - len(kept) - len(held_out)
    log.info(
        "%d problems to train on, %d held out, %d repeats removed.",
        len(kept),
        len(held_out),
        num_repeats,
    )
    return ProblemSet("training data", kept, held_out, new_readings)


def load_evaluation(
    settings: DataSettings,
    need_answer: bool = True,
    training: ProblemSet | None = None,
    *,
    resuming: bool = False,
    supervised: bool = False,
    keep_repeats: bool = False,
) -> dict[str, ProblemSet]:
    """A set for each source in `eval_data`, by name.

    Without `training`, a held-out set costs a reading of `data`.
    """
    if training is None and any(map(_is_held_out, settings.eval_data)):
        if not settings.data:
            raise QarlError(
                f"{HELD_OUT} is a part of a run's training data. Give a run folder and no column flags, or name files."
            )
        training = load_training(
            settings, need_answer, resuming=resuming, supervised=supervised, keep_repeats=keep_repeats
        )
    other_sources = [source for source in settings.eval_data if not _is_held_out(source)]
    tables = iter(_read_tables(settings, other_sources, supervised, held_out=True))
    sets = {}
    for name, source in zip(set_names(settings.eval_data), settings.eval_data, strict=True):
        if training is not None and _is_held_out(source):
            problems = training.held_out
        else:
            problems = _problems_of(next(tables), settings, need_answer, resuming, supervised)
        sets[name] = ProblemSet(name, problems)
    return sets


def save_sources(settings: DataSettings, folder: Path) -> dict[str, list[str]]:
    """`data` and `eval_data` as text that repeats the run from any folder. Rows in memory are written under `folder`.

    A saved file's path holds a hash of its rows, so changed rows never overwrite those of an earlier start.
    """
    saved: dict[str, list[str]] = {"data": [], "eval_data": []}
    for source in settings.data:
        saved["data"].append(_save(source, "train", folder, held_out=False))
    for source, name in zip(settings.eval_data, set_names(settings.eval_data), strict=True):
        saved["eval_data"].append(_save(source, name, folder, held_out=True))
    return saved


def _is_held_out(source: Source) -> bool:
    return isinstance(source, str) and source == HELD_OUT


def _read_tables(settings: DataSettings, sources: Sequence[Source], supervised: bool, held_out: bool) -> list[Table]:
    flags = dict.fromkeys(settings.prompt_column, "--prompt-column")
    if supervised and settings.response_column:
        flags[settings.response_column] = "--response-column"
    if not supervised and settings.answer_column:
        flags[settings.answer_column] = "--answer-column"
    tables = []
    users_tables = []
    for source in sources:
        table = Table(label_of(source, held_out), read_rows(source, held_out, list(flags)))
        if not table.rows:
            raise QarlError(f"{table.label} has no rows. It needs a prompt and an answer for each problem.")
        tables.append(table)
        if not is_builtin(source):
            users_tables.append(table)

    # Sets name their columns differently, so a named column is used where it exists.
    # To exist nowhere is a mistake.
    may_be_in_training_data = held_out and not all(map(is_builtin, settings.data))
    if users_tables and not may_be_in_training_data:
        for name, flag in flags.items():
            if not any(table.has(name) for table in users_tables):
                raise users_tables[0].lacks(f"column {name}", f"Check {flag}.")
    return tables


def _problems_of(
    table: Table,
    settings: DataSettings,
    need_answer: bool,
    resuming: bool,
    supervised: bool,
) -> list[Problem]:
    """The table's problems, from the named columns if it has them."""
    prompt_columns = settings.prompt_column
    if not all(map(table.has, prompt_columns)):
        prompt_columns = []
    column = settings.response_column if supervised else settings.answer_column
    if not column or not table.has(column):
        column = None
    if supervised:
        return make_conversations(table, prompt_columns, column)
    return make_problems(table, prompt_columns, column, need_answer, allow_puzzles=resuming)


def _save(source: Source, name: str, folder: Path, held_out: bool) -> str:
    if held_out and _is_held_out(source):
        return HELD_OUT
    if isinstance(source, str):
        return absolute(source)
    lines = [json.dumps(row.values, ensure_ascii=False) + "\n" for row in read_rows(source, held_out)]
    data = "".join(lines).encode()
    digest = hashlib.sha256(data).hexdigest()
    path = folder.absolute() / digest[:12] / f"{name}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(data)
        partial.replace(path)
    return str(path)
