"""The processes of episodes, as their parent sees them: calls with a time limit, and a bound on what they print."""

import contextlib
import functools
import logging
import os
import resource
import sys
import time
from collections.abc import Collection
from multiprocessing.connection import Listener, wait
from multiprocessing.reduction import send_handle
from typing import Any

from qarl.episodes.environment import Description, kill_children
from qarl.episodes.forking import Forker
from qarl.episodes.settings import EpisodeSettings
from qarl.errors import QarlError
from qarl.rewards.outcomes import Failure
from qarl.rewards.settings import GRADERS, USER_TIMEOUT, RewardSettings
from qarl.rewards.workers import Workers
from qarl.text import printable
from qarl.user_code import function_text, pickled_by_value_if_needed

logger = logging.getLogger(__name__)

MOST_PRINTED = 1 << 20
"""An episode that prints more bytes than this fails."""
_SHOWN_BYTES = 20_000
_PIPE_BYTES = 1 << 16
_START_SECONDS = 120.0
_WAKE_SECONDS = 0.1


class EpisodeFailed(Exception):
    """The user's code raised, hung or crashed, or the conversation cannot go on. It costs one episode."""


class Host:
    """Loads a user's tools and environment in a worker, and checks them. Close it after use."""

    def __init__(self, settings: EpisodeSettings, rewards: RewardSettings) -> None:
        self.settings = settings
        self.timeout = rewards.reward_timeout or USER_TIMEOUT
        self.takes_snapshots = any(reward not in GRADERS for reward in rewards.reward)
        """Whether there is a reward that may ask for `environments`."""
        self.worker = _make_worker(settings)
        self._room_to_show = _SHOWN_BYTES
        try:
            self.description = self._describe()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the worker, and with it every process that it or the user's code started."""
        self.worker.close()

    @property
    def max_processes(self) -> int:
        """Each takes two of the files that this process may have open, and a third is left for other uses."""
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return open_files // 3 if open_files > 0 else sys.maxsize

    def show(self, printed: bytes) -> None:
        """Pass on the first of what episodes print. Standard output may hold the command's JSON."""
        if self._room_to_show <= 0:
            return
        print(printable(printed[: self._room_to_show].decode(errors="replace")), end="", file=sys.stderr)
        self._room_to_show -= len(printed)
        if self._room_to_show <= 0:
            logger.warning("episodes have printed over %d bytes, so no more of it is shown.", _SHOWN_BYTES)

    def _describe(self) -> Description:
        try:
            with contextlib.closing(Process(self, seed=0)) as process:
                process.send("describe", seconds=_START_SECONDS)
                while not ready([process], block=True):
                    pass
                return process.receive()
        except EpisodeFailed as failure:
            raise QarlError(str(failure).rstrip()) from None


class Process:
    """One episode's process. `send` starts a call, and `receive` gives its result once `ready` lists the process."""

    def __init__(self, host: Host, seed: int) -> None:
        self._host = host
        with Listener() as listener:
            self._pid = host.worker.call("start", listener.address, seconds=_START_SECONDS)
            if isinstance(self._pid, Failure):
                raise EpisodeFailed(f"Its process could not be started. {self._pid.reason}")
            self.connection = listener.accept()
        self.output, child_output = os.pipe()
        send_handle(self.connection, child_output, self._pid)
        os.close(child_output)
        self.connection.send(seed)

        self.output_is_open = True
        self._bytes_printed = 0
        self._seconds = 0.0
        self._deadline = 0.0

    def send(self, method: str, *arguments: Any, seconds: float | None = None) -> None:
        """Call a method of its `Environment`."""
        self._seconds = seconds or self._host.timeout
        self._deadline = time.monotonic() + self._seconds
        with contextlib.suppress(OSError):  # If it has crashed, `receive` says so.
            self.connection.send((method, arguments))

    @property
    def is_past_a_limit(self) -> bool:
        return self._bytes_printed > MOST_PRINTED or time.monotonic() > self._deadline

    def read_output(self) -> None:
        printed = os.read(self.output, _PIPE_BYTES)
        self.output_is_open = bool(printed)
        self._bytes_printed += len(printed)
        self._host.show(printed)

    def receive(self) -> Any:
        """The call's result. Raises `EpisodeFailed` if there is none."""
        if self._bytes_printed > MOST_PRINTED:
            self._abandon()
            raise EpisodeFailed(f"It printed over {MOST_PRINTED:,} bytes. Print less, or write to a file.")
        try:
            if not self.connection.poll():
                self._abandon()
                raise EpisodeFailed(f"It gave no result in {self._seconds:g} seconds. --reward-timeout sets the limit.")
            result = self.connection.recv()
        except (EOFError, OSError):
            raise EpisodeFailed(f"Its process crashed, with exit code {self.close()}.") from None
        except Exception as error:  # Unpickling can fail in any way.
            raise EpisodeFailed(f"Its result cannot be read: {error!r:.200}") from None
        if isinstance(result, Failure):
            raise EpisodeFailed(result.reason)
        return result

    def close(self) -> int | None:
        """End the process, and give its exit code."""
        if self.connection.closed:
            return None
        try:
            exit_code = self._host.worker.call("stop", self._pid, seconds=_START_SECONDS)
        except QarlError:
            return None  # The host was closed first, which ended the process.
        finally:
            self.connection.close()
            os.close(self.output)
        return None if isinstance(exit_code, Failure) else exit_code

    def _abandon(self) -> None:
        """A tool that hangs or floods is often waiting for a program that does."""
        kill_children(self._pid)
        self.close()


def ready(processes: Collection[Process], block: bool) -> list[Process]:
    """Those whose calls are over, well or badly. With `block`, wait a moment for one."""
    sources: list[Any] = [process.connection for process in processes]
    sources += [process.output for process in processes if process.output_is_open]
    readable = set(wait(sources, _WAKE_SECONDS if block else 0))
    over = []
    for process in processes:
        if process.output in readable:
            process.read_output()
        if process.connection in readable or process.is_past_a_limit:
            over.append(process)
    return over


def open_host(settings: EpisodeSettings, rewards: RewardSettings) -> contextlib.AbstractContextManager[Host | None]:
    """For a `with` block. It gives None if there are no tools and no environment."""
    if not settings.user_code:
        return contextlib.nullcontext()
    return contextlib.closing(Host(settings, rewards))


def _make_worker(settings: EpisodeSettings) -> Workers:
    # A worker may start again after the current folder has changed.
    tools = [_from_any_folder(tool) for tool in settings.tools]
    settings = settings.model_copy(update={"tools": tools, "environment": _from_any_folder(settings.environment)})
    try:
        with pickled_by_value_if_needed(settings.user_code):
            return Workers(functools.partial(Forker, settings), size=1, role="a tool or environment")
    except Exception as error:
        raise QarlError(
            f"a tool or environment cannot be sent to a worker process ({error}). "
            "Create such objects inside it, or put it in a file and give FILE.py:NAME."
        ) from None


def _from_any_folder(code: Any) -> Any:
    return function_text(code) if isinstance(code, str) else code
