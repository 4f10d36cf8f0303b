"""One reward each, applied to many responses in the background."""

import contextlib
import functools
import importlib.machinery
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle

from qarl.errors import QarlError
from qarl.records import Problem, Rollout
from qarl.rewards import answers, graders, user_rewards
from qarl.rewards.graders import Comparison
from qarl.rewards.user_rewards import Score
from qarl.rewards.workers import Failure, Workers
from qarl.settings import user_path
from qarl.user_code import UNREPEATABLE, function_name

logger = logging.getLogger(__name__)

# A built-in grader gives a verdict, or None for a response with no answer.
Outcome = Score | Failure | bool | None
Later = Callable[[], list[Outcome]]


class Scorer:
    builtin = True

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that this reward cannot be applied to."""
        if any(problem.answer is None for problem in problems):
            raise QarlError("the built-in graders need a reference answer. Name its column with --answer-column.")

    def submit(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Later:
        raise NotImplementedError

    def close(self) -> None:
        """End its workers, if it has any."""


class ChoiceScorer(Scorer):
    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        for problem in problems:
            if answers.option_letter(problem.answer or "") is None:
                raise QarlError(
                    f"the choice grader needs answers that are letters from A to J, and one is {problem.answer!r:.60}. "
                    "Name a column of letters with --answer-column, or use another --reward."
                )

    def submit(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Later:
        return lambda: [graders.grade_choice(r.text, p.answer or "") for p, r in zip(problems, rollouts, strict=True)]


class _PooledScorer(Scorer):
    def __init__(self, load: Callable[[], Callable[..., Any]], size: int, seconds: float) -> None:
        self._workers = Workers(load, size)
        self._threads = ThreadPoolExecutor(size, "qarl-reward")
        self._call = functools.partial(self._workers.call, seconds=seconds)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._threads.shutdown()


class MathScorer(_PooledScorer):
    def __init__(self, size: int, seconds: float) -> None:
        super().__init__(graders.load_comparer, size, seconds)
        self._threads.submit(self._call, Comparison("1", "1"))

    def submit(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Later:
        verdicts = [graders.grade_math(r.text, p.answer or "") for p, r in zip(problems, rollouts, strict=True)]
        pairs = dict.fromkeys(verdict for verdict in verdicts if isinstance(verdict, Comparison))
        futures = {pair: self._threads.submit(self._call, pair) for pair in pairs}
        return lambda: [futures[v].result() if isinstance(v, Comparison) else v for v in verdicts]


class UserScorer(_PooledScorer):
    builtin = False

    def __init__(self, reward: str | Callable[..., Any], size: int, seconds: float) -> None:
        self._name = function_name(reward)
        if isinstance(reward, str):
            _check_file(reward)
        try:
            with _portable(reward):
                super().__init__(functools.partial(user_rewards.Caller, reward), size, seconds)
        except Exception as error:
            raise QarlError(
                f"the reward {self._name} cannot be sent to a worker process ({error}). "
                "Create such objects inside the function, or put it in a file and give FILE.py:FUNCTION."
            ) from None
        self._signature = self._workers.call(seconds=60)
        if isinstance(self._signature, Failure):
            self.close()
            raise QarlError(f"the reward {self._name} could not be loaded. {self._signature.reason}")
        self.batched = self._signature.batched
        if self.batched:
            # One worker takes the batches in order, so the function keeps its state and loads its model once.
            self._threads = ThreadPoolExecutor(1, "qarl-reward")
        self._warned = False

    def check(self, problems: Sequence[Problem]) -> None:
        columns = dict.fromkeys(name for problem in problems for name in user_rewards.trl_row(problem))
        for name in self._signature.columns if problems else ():
            if name not in columns:
                raise QarlError(
                    f"the reward {self._name} takes `{name}`, but the data has no such column "
                    f"(it has: {', '.join(columns) or 'none'}). Rename the argument or the column"
                    f"{', or give --answer-column' if name in ('answer', 'solution') else ''}."
                )

    def submit(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Later:
        if self.batched:
            return self._threads.submit(self._batch, user_rewards.trl_arguments(problems, rollouts, step)).result
        futures: list[Future[Outcome]] = [
            self._threads.submit(self._one, user_rewards.verl_arguments(problem, rollout))
            for problem, rollout in zip(problems, rollouts, strict=True)
        ]
        return lambda: [future.result() for future in futures]

    def _one(self, arguments: dict[str, Any]) -> Outcome:
        result = self._call(arguments)
        return result if isinstance(result, Failure) else result[0]

    def _batch(self, arguments: dict[str, Any]) -> list[Outcome]:
        count = len(arguments["completions"])
        result = self._call(arguments) if count else []
        if not isinstance(result, Failure):
            return result
        if count == 1:
            return [result]
        if not self._warned:
            self._warned = True
            logger.warning(
                "the reward %s failed on a batch, so it is called on each response alone. %s",
                self._name,
                result.reason.strip().rpartition("\n")[2],
            )
        return [
            self._one({key: value[i : i + 1] if isinstance(value, list) else value for key, value in arguments.items()})
            for i in range(count)
        ]


def _check_file(reward: str) -> None:
    if reward.startswith(UNREPEATABLE):
        raise QarlError(
            f"the reward {function_name(reward)} was given from Python. "
            "Pass it to qarl.train again, or put it in a file and give --reward FILE.py:FUNCTION."
        )
    file = reward.rpartition(":")[0]
    if file.endswith(".py") and not user_path(file).is_file():
        raise QarlError(f"the reward file {file} does not exist. Check its path, which starts from {Path.cwd()}.")


@contextlib.contextmanager
def _portable(reward: Any) -> Iterator[None]:
    """Pickle a function's code, not its name, when a worker could not import its module."""
    module = inspect.getmodule(getattr(reward, "func", reward))
    top = module.__name__.partition(".")[0] if module else "builtins"
    if top in ("builtins", "__main__") or importlib.machinery.PathFinder.find_spec(top):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)
