"""Ctrl-C and SIGTERM as a request to stop, which the loop reads between steps."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from qarl.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

ECHO_SECONDS = 0.1
"""Launchers such as `timeout` signal both a process and its group, so one request can arrive twice."""


@dataclass
class StopRequest:
    signal: int | None = None
    """The number of the signal that asked. A command then exits with 128 plus it."""

    def agreed(self, ranks: Ranks) -> bool:
        """Whether any rank has been asked. A signal reaches each at another moment, and all must stop at one step."""
        first = next(filter(None, ranks.gather(self.signal)), None)
        if first:
            self.signal = self.signal or first
        return first is not None

    def obey(self) -> None:
        """End as the signal would have. Call this once the run is saved."""
        assert self.signal is not None
        logger.warning("stopped, with every finished step saved. Run the same command again to go on.")
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """A signal sets the request, and a Ctrl-C after it raises KeyboardInterrupt. Only the main thread gets any."""
    stop = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    first_at: float | None = None

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            stop.signal = number
            logger.info("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        # A scheduler and torchrun may each send a SIGTERM, seconds apart.
        elif number == signal.SIGINT and time.monotonic() - first_at >= ECHO_SECONDS:
            raise KeyboardInterrupt

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            # None stands for a handler that was not set from Python, and cannot be set back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
