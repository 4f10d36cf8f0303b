"""Work that is done once: a job is finished when its result is in results/. Several processes can share the jobs."""

import fcntl
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments" / "results"
WORK = ROOT / "build" / "experiments"
MISSING = "not run"
"""What a table says in place of a result."""

Result = dict[str, Any]
Rows = Iterator[list[str]]
"""A table, with its heading first."""
Job = tuple[str, Callable[[], Result]]
Plan = Callable[[], Iterable[Job]]
"""The jobs that can run now. It is asked again after each, since a result can decide what comes next."""


def result(name: str) -> Result | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def work_through(plan: Plan) -> None:
    """Run jobs until each is finished or is another process's."""
    while any(_attempt(name, job) for name, job in plan()):
        pass


def _attempt(name: str, job: Callable[[], Result]) -> bool:
    lock = WORK / f"{name}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if result(name) is not None:
            return False
        print(f"Running {name}.", file=sys.stderr, flush=True)
        _save(name, job())
        return True


def _save(name: str, values: Result) -> None:
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    partial = path.with_suffix(".partial")
    partial.write_text(f"{{\n{lines}\n}}\n")
    partial.replace(path)
