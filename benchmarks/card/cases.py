"""Running cases in worker processes until a deadline, past any that fails, crashes, hangs or runs out of memory."""

import multiprocessing
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

import psutil

Result = dict[str, Any]
"""A case's name, status and figures. A fault also has its "error"."""

FAULTS = ("failed", "crashed", "timed out")


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Result]
    """It is pickled. It gives the figures, and a status unless that is "ok"."""


@dataclass(frozen=True)
class Queue:
    """Cases that start in order. Those that are timed need the card alone, and so have one worker."""

    cases: list[Case]
    num_workers: int = 1

    def matching(self, pattern: re.Pattern[str]) -> "Queue":
        return replace(self, cases=[case for case in self.cases if pattern.search(case.name)])


def run_queues(queues: list[Queue], seconds_per_case: float, deadline: float) -> Iterator[Result]:
    """Run the queues side by side, and give a result for every case. `deadline` is a value of `time.time()`."""
    results: SimpleQueue[Result] = SimpleQueue()
    threads = []
    for queue in queues:
        waiting: SimpleQueue[Case] = SimpleQueue()
        for case in queue.cases:
            waiting.put(case)
        for _ in range(queue.num_workers):
            arguments = (waiting, results, seconds_per_case, deadline)
            threads.append(threading.Thread(target=_keep_a_worker_busy, args=arguments, daemon=True))
            threads[-1].start()

    for _ in range(sum(len(queue.cases) for queue in queues)):
        yield results.get()
    for thread in threads:
        thread.join()


def _keep_a_worker_busy(
    waiting: SimpleQueue[Case], results: SimpleQueue[Result], seconds_per_case: float, deadline: float
) -> None:
    worker = None
    with suppress(Empty):
        while case := waiting.get_nowait():
            start = time.time()
            if start >= deadline:
                results.put({"name": case.name, "status": "not reached"})
                continue
            worker = worker or _Worker()
            result = worker.run(case, min(seconds_per_case, deadline - start))
            # After an error on the card, every later call in that process may fail too.
            if result["status"] in FAULTS:
                worker.kill()
                worker = None
            if result["status"] == "timed out" and time.time() >= deadline:
                result = {"status": "not reached"}
            results.put({"name": case.name, **result, "wall_seconds": round(time.time() - start, 1)})
    if worker:
        worker.kill()


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, workers_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(workers_end,))
        self._process.start()
        workers_end.close()

    def run(self, case: Case, seconds: float) -> Result:
        try:
            self._connection.send(case.run)
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            return {"status": "crashed", "error": f"its process ended with code {self._process.exitcode}"}
        return {"status": "timed out", "error": f"it took over {seconds:.0f} s"}

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.join()


def _serve(connection: Connection) -> None:
    while True:
        run = connection.recv()
        try:
            result = {"status": "ok"} | run()
        except Exception as error:
            # By name, since importing torch would slow every worker that does not need it.
            is_memory = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
            result = {"status": "out of memory" if is_memory else "failed", "error": traceback.format_exc()}
        connection.send(result)
