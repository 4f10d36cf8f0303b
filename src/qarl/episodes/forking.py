"""The worker that loads the user's code once, and then forks a process for each episode.

A fork takes milliseconds and shares the worker's memory, so every episode can have one, and a crash costs only that.
"""

import contextlib
import gc
import os
import signal
import sys
import traceback
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from qarl.episodes.environment import Environment
from qarl.episodes.settings import EpisodeSettings
from qarl.errors import QarlError
from qarl.rewards.outcomes import Failure
from qarl.user_code import load_functions


class Forker:
    def __init__(self, settings: EpisodeSettings) -> None:
        loaded = load_functions(settings.user_code)
        factory = None if settings.environment is None else loaded.pop()
        self._environment = Environment(settings, loaded, factory)
        # Otherwise collecting garbage in a child would write to all the shared memory, and so copy it.
        gc.freeze()

    def __call__(self, method: str, argument: Any) -> Any:
        return getattr(self, method)(argument)

    def start(self, address: str) -> int:
        """Fork a process that answers calls from the listener at `address`, and give its id."""
        with Client(address) as connection:
            pid = os.fork()
            if pid == 0:
                try:
                    _serve(connection, self._environment)
                finally:
                    os._exit(1)
        return pid

    def stop(self, pid: int) -> int:
        """End a process, and give its exit code."""
        # This raises if the process is not this worker's child, so no stranger with its id is killed.
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            os.kill(pid, signal.SIGKILL)
            _, status = os.waitpid(pid, 0)
        return os.waitstatus_to_exitcode(status)


def _serve(connection: Connection, environment: Environment) -> None:
    """An episode's main function. What it prints goes to a pipe, so that the parent can bound it."""
    # A scheduler signals every process of a job, and the run still needs this one to finish its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    output = recv_handle(connection)
    os.dup2(output, 1)
    os.dup2(output, 2)
    seed = connection.recv()
    environment.seed(seed)
    while True:
        method, arguments = connection.recv()
        try:
            result = getattr(environment, method)(*arguments)
        except QarlError as error:
            result = Failure(str(error))
        except BaseException:
            result = Failure(traceback.format_exc(limit=-10)[-4000:])
        with contextlib.suppress(OSError, ValueError):  # The user's code may have closed them.
            sys.stdout.flush()
            sys.stderr.flush()
        connection.send(result)
