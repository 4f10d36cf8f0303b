"""Worker processes that call one function under a time limit.

An executor cannot stop one call without losing the others, so each worker is a loky process of its own, with a pipe.
Unlike multiprocessing's spawn, loky does not run the caller's script again.
"""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe, resource_tracker, util
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import loky.backend.resource_tracker
from loky.backend.process import LokyProcess

from qarl.errors import QarlError
from qarl.kernels.cores import usable_cores

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_LAUNCH = threading.Lock()


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised, crashed or ran out of time."""

    reason: str
    timed_out: bool = False


def default_size() -> int:
    """A worker for each core, up to 8. Each of torchrun's ranks has its own, so a host's ranks divide the cores."""
    return max(1, min(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 8))


class Workers:
    """Up to `size` processes, started as they are needed. Each calls `load()` once, then the function that it gave.

    Any thread may call. The clock starts once a worker has loaded and is free.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]], size: int) -> None:
        recipe = cloudpickle.dumps(load)
        self._all = [_Worker(recipe) for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)
        # At exit, multiprocessing runs its finalizers and then waits for its children.
        self.close = util.Finalize(self, _close, (self._all,), exitpriority=0)

    def call(self, *arguments: Any, seconds: float) -> Any:
        """The function's result, or a `Failure`. Raises `QarlError` if no worker can load the function."""
        worker = self._idle.get()
        try:
            return worker.call(arguments, seconds)
        except BaseException:
            worker.stop()  # Or its late reply would answer the next call.
            raise
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._process: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def call(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        if self._process is None or not self._process.is_alive():
            self._start()
        request = cloudpickle.dumps(arguments)
        try:
            self._pipe.send_bytes(request)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            return Failure(f"Its process crashed, with exit code {self.stop()}.")
        self.stop()
        return Failure(f"It gave no result in {seconds:g} seconds. --reward-timeout sets the limit.", timed_out=True)

    def stop(self, for_good: bool = False) -> int | None:
        with self._lock:
            self._closed |= for_good
            process, self._process = self._process, None
            if process is None:
                return None
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            self._lifeline.close()
            process.join()
            return process.exitcode

    def _start(self) -> None:
        self.stop()
        with self._lock:
            if self._closed:
                raise QarlError("the reward workers have been closed.")
            self._pipe, far_pipe = Pipe()
            far_lifeline, self._lifeline = Pipe(duplex=False)
            with far_pipe, far_lifeline:
                self._process = _launch(far_pipe, far_lifeline)
        try:
            self._pipe.send_bytes(self._recipe)
            problem = self._pipe.recv()
        except (EOFError, OSError):
            problem = f"a reward's process ended as it loaded, with exit code {self.stop()}. Try running its file."
        if problem:
            raise QarlError(problem)


def _close(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.stop(for_good=True)


def _launch(pipe: Connection, lifeline: Connection) -> LokyProcess:
    """Start a process with the stop signals blocked, so that a Ctrl-C during its start-up cannot end it."""
    with _LAUNCH:
        # Starting a tracker would unblock them.
        resource_tracker.ensure_running()
        loky.backend.resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            process = LokyProcess(target=_serve, args=(pipe, lifeline), daemon=False)
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _serve(pipe: Connection, lifeline: Connection) -> None:
    os.setsid()
    os.set_inheritable(pipe.fileno(), False)
    # The lifeline closes when the parent ends, however it ends. A thread could not act on that while a huge power
    # holds the interpreter's lock, so a shell waits for it, and ends this group: the worker and all it has started.
    guard = subprocess.Popen(["/bin/sh", "-c", "trap '' INT TERM; read _; kill -s KILL 0"], stdin=lifeline.fileno())
    # A scheduler signals every process of a job. The parent still needs its workers to finish the step and save.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # Standard output belongs to `--json`.
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, OSError), contextlib.redirect_stdout(open(2, "w", 1, closefd=False)):
        _answer(pipe)
    guard.wait()


def _answer(pipe: Connection) -> None:
    recipe = pipe.recv_bytes()
    try:
        function = cloudpickle.loads(recipe)()
    except QarlError as error:
        return pipe.send(str(error))
    except BaseException:
        return pipe.send(f"a reward could not be loaded:\n{traceback.format_exc()}")
    pipe.send(None)
    while True:
        request = pipe.recv_bytes()
        try:
            result = function(*cloudpickle.loads(request))
        except BaseException:
            result = Failure(traceback.format_exc())
        pipe.send(result)
