"""`qarl.grade`: the math grader on one response, from any thread."""

import functools
import os
import threading

from qarl.rewards.formulas import GRADE_SECONDS, Comparison, load_comparer
from qarl.rewards.graders import grade_math
from qarl.rewards.workers import Workers, default_size

_LOCK = threading.Lock()


def grade(response: str, answer: str | float) -> bool:
    """Whether the response's final answer equals `answer`. One that takes over five seconds to compare is wrong."""
    verdict = grade_math(response, "" if answer is None else str(answer))
    if isinstance(verdict, Comparison):
        with _LOCK:
            workers = _workers(os.getpid())
        verdict = workers.call(verdict, seconds=GRADE_SECONDS)
    return verdict is True


@functools.cache
def _workers(pid: int) -> Workers:
    """One pool for each process id, since a forked child must not share its parent's pipes."""
    return Workers(load_comparer, default_size())
