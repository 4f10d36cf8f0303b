"""Worker processes that call one function under a time limit.

An executor cannot stop one call without losing the others, so each worker is a loky process of its own, with a pipe.
Unlike multiprocessing's spawn, loky does not run the caller's script again.
"""

import contextlib
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe, resource_tracker, util
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import loky.backend.resource_tracker
from loky.backend.process import LokyProcess

from qarl.errors import QarlError
from qarl.kernels.cores import usable_cores
from qarl.rewards.outcomes import Failure

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_LAUNCH_LOCK = threading.Lock()
_POLL_SECONDS = 0.1


def default_size() -> int:
    """A worker for each core, up to 8. Each of torchrun's ranks has its own, so a host's ranks divide the cores."""
    ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(usable_cores() // ranks_on_host, 8))


class Workers:
    """Up to `size` processes, started as they are needed. Each calls `load()` once, then the function that it gave.

    Any thread may call. The clock starts once a worker has loaded and is free.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]], size: int, role: str = "a reward") -> None:
        """`role` names the user's code in errors."""
        pickled_load = cloudpickle.dumps(load)
        self._all = [_Worker(pickled_load, role) for _ in range(size)]
        # The worker that was used last is used next, so no more processes start than are needed.
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)
        # As a finalizer, `close` also runs at exit, before multiprocessing waits for its child processes.
        self.close = util.Finalize(self, _close, (self._all,), exitpriority=0)

    def call(self, *arguments: Any, seconds: float, abandon: Callable[[float], bool] = lambda _: False) -> Any:
        """The function's result, or a `Failure`. Raises `QarlError` if no worker can load the function.

        While the call lasts, `abandon` is given the seconds so far, and says whether to stop waiting.
        """
        worker = self._idle.get()
        try:
            return worker.call(arguments, seconds, abandon)
        except BaseException:
            worker.stop()  # Otherwise its late reply would be taken as the answer to the next call.
            raise
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, pickled_load: bytes, role: str) -> None:
        self._role = role
        self._pickled_load = pickled_load
        self._process: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def call(self, arguments: tuple[Any, ...], seconds: float, abandon: Callable[[float], bool]) -> Any:
        if self._process is None or not self._process.is_alive():
            self._start()
        request = cloudpickle.dumps(arguments)
        try:
            self._pipe.send_bytes(request)
            started = time.monotonic()
            while not self._pipe.poll(min(seconds, _POLL_SECONDS)):
                waited = time.monotonic() - started
                if waited >= seconds or abandon(waited):
                    self.stop()
                    reason = f"It gave no result in {seconds:g} seconds. --reward-timeout sets the limit."
                    return Failure(reason, timed_out=True, abandoned=waited < seconds)
            return self._pipe.recv()
        except (EOFError, OSError):
            return Failure(f"Its process crashed, with exit code {self.stop()}.")

    def stop(self, for_good: bool = False) -> int | None:
        """End the process and give its exit code. The next call starts another, unless this is `for_good`."""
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
            self._pipe, child_pipe = Pipe()
            child_lifeline, self._lifeline = Pipe(duplex=False)
            with child_pipe, child_lifeline:
                self._process = _launch(child_pipe, child_lifeline)
        try:
            self._pipe.send((self._pickled_load, self._role))
            load_error = self._pipe.recv()
        except (EOFError, OSError):
            load_error = (
                f"{self._role}'s process ended as it loaded, with exit code {self.stop()}. Try running its file."
            )
        if load_error:
            raise QarlError(load_error)


def _close(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.stop(for_good=True)


def _launch(pipe: Connection, lifeline: Connection) -> LokyProcess:
    """Start a process with the stop signals blocked, so that a Ctrl-C during its start-up cannot end it."""
    with _LAUNCH_LOCK:
        # Start the resource trackers first, since starting one unblocks those signals.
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
    """The worker process's main function."""
    os.setsid()
    os.set_inheritable(pipe.fileno(), False)
    # The lifeline is a pipe that closes when the parent ends, even by `kill -9`. A shell waits for that, and then kills
    # the worker and all it has started. A thread could not: computing a huge power holds the interpreter's lock.
    guard = subprocess.Popen(["/bin/sh", "-c", "trap '' INT TERM; read _; kill -s KILL 0"], stdin=lifeline.fileno())
    # A scheduler signals every process of a job. The parent still needs its workers to finish the step and save.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    # A reward may start processes of its own. They should start and end as in any program, not in loky's way.
    multiprocessing.set_start_method(None, force=True)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # Send what the reward prints to standard error, since standard output may hold the command's JSON.
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, OSError), contextlib.redirect_stdout(open(2, "w", 1, closefd=False)):
        _answer_calls(pipe)
    guard.wait()


def _answer_calls(pipe: Connection) -> None:
    """Load the function, reply with None or why that failed, and then reply to each call."""
    pickled_load, role = pipe.recv()
    try:
        function = cloudpickle.loads(pickled_load)()
    except QarlError as error:
        return pipe.send(str(error))
    except BaseException:
        return pipe.send(f"{role} could not be loaded:\n{traceback.format_exc()}")
    pipe.send(None)
    while True:
        request = pipe.recv_bytes()
        try:
            result = function(*cloudpickle.loads(request))
        except BaseException:
            result = Failure(traceback.format_exc())
        pipe.send(result)
