"""The loop that steps the engine for all requests. Other threads reach it only through its inbox.

It never waits for a client: it appends tokens to lists, which each reply reads at its own pace.
"""

import logging
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from qarl.records import Rollout
from qarl.sample.engine import Engine, Request
from qarl.sample.runner import Token
from qarl.sample.sampling import Sampling
from qarl.serve.errors import ApiError

logger = logging.getLogger(__name__)

FAILED = ApiError("The server failed on this request. Its log has the cause.", status=500)
_STOPPING = ApiError("The server is stopping.", status=503)
_CANCELLED = ApiError("The client has left.", status=499)


@dataclass(eq=False)
class Choice:
    """One response, and how far it has come."""

    prompt_ids: list[int]
    sampling: Sampling
    sample_index: int
    tokens: list[Token] = field(default_factory=list)
    rollout: Rollout | None = None
    """Set after its last token."""


class Job:
    """All the responses that one HTTP request asks for."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.outcome: Future[ApiError | None] = Future()
        """None once every choice has its rollout."""
        self.outcome.set_running_or_notify_cancel()  # From now on only the worker can end it.


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._suspects: set[Job] = set()
        """Jobs that were in a step that failed. Each runs again alone, to find which was the cause."""
        self._running: dict[Job, set[Request]] = {}
        self._owners: dict[Request, tuple[Job, Choice]] = {}
        self._is_stopping = False
        self._is_closed = False

    @property
    def num_responses(self) -> int:
        """In the engine now."""
        return len(self._owners)

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._waiting.append, job))

    def cancel(self, job: Job) -> None:
        """Free a job's pages. One that has ended is left alone."""
        self._inbox.put(partial(self._end, job, _CANCELLED))

    def stop(self) -> None:
        """End every job with an error after this step, and any that come later. A signal's handler may call it."""
        self._inbox.put(partial(setattr, self, "_is_stopping", True))

    def close(self) -> None:
        """Make `run` return."""
        self._inbox.put(partial(setattr, self, "_is_closed", True))

    def run(self) -> None:
        while not self._is_closed:
            if not self._running and not self._waiting:
                self._inbox.get()()
            while not self._inbox.empty():
                self._inbox.get()()
            if self._is_stopping:
                for job in [*self._running, *self._waiting]:
                    self._end(job, _STOPPING)
            try:
                self._start_waiting()
                self._step()
            except Exception:  # Such as running out of memory.
                logger.error("a step of the engine failed.\n%s", traceback.format_exc())
                self._recover()

    def _start_waiting(self) -> None:
        while self._waiting and not (self._suspects and self._running):
            job = self._waiting.popleft()
            self._running[job] = set()
            for choice in job.choices:
                if choice.rollout is None:
                    self._start(job, choice)

    def _start(self, job: Job, choice: Choice) -> None:
        # After a failure it samples the same tokens again, so a reader only has to wait until they catch up.
        choice.tokens = []
        request = Request(
            choice.prompt_ids, choice.sampling, sample_index=choice.sample_index, on_token=choice.tokens.append
        )
        self._engine.submit(request)
        self._running[job].add(request)
        self._owners[request] = job, choice

    def _step(self) -> None:
        for request, rollout in self._engine.step():
            job, choice = self._owners.pop(request)
            choice.rollout = rollout
            self._running[job].remove(request)
            if not self._running[job]:
                self._end(job, None)

    def _recover(self) -> None:
        jobs = list(self._running)
        if len(jobs) == 1:
            self._end(jobs[0], FAILED)
            return
        for job in reversed(jobs):
            self._release(job)
            self._suspects.add(job)
            self._waiting.appendleft(job)

    def _end(self, job: Job, error: ApiError | None) -> None:
        if job.outcome.done():
            return
        if job in self._running:
            self._release(job)
        else:
            self._waiting.remove(job)
        self._suspects.discard(job)
        job.outcome.set_result(error)

    def _release(self, job: Job) -> None:
        for request in self._running.pop(job):
            self._engine.release(request)
            del self._owners[request]
