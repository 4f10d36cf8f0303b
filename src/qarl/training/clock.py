"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the block's seconds to `time/NAME`."""
        started = time.perf_counter()
        yield
        key = f"time/{name}"
        self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - started
