"""Rewards for a batch of responses: several are weighted and summed, and each is logged."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from qarl.errors import QarlError, StepFailed
from qarl.records import Problem, Rollout
from qarl.rewards.graders import GRADE_SECONDS
from qarl.rewards.scorers import ChoiceScorer, Later, MathScorer, Outcome, Scorer, UserScorer
from qarl.rewards.settings import RewardSettings
from qarl.rewards.user_rewards import Score
from qarl.rewards.workers import Failure, default_size
from qarl.user_code import function_name

logger = logging.getLogger(__name__)

_OWN_METRICS = ("mean", "failures", "timeouts", "none", "no_answer", "overlong")
_USER_SECONDS = 30.0


@dataclass(frozen=True)
class Rewards:
    total: list[float]
    """What training uses. NaN where no reward applied, or a user's reward failed."""
    penalties: list[float]
    """What the length penalty took from each total."""
    correct: list[bool]
    """Whether the first built-in grader, or else the first reward, gave 1 or more."""
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class Pending:
    outcomes: list[Later]
    penalties: list[float]

    def settled(self) -> "Pending":
        """Wait for the outcomes. The result can be sent to another rank."""
        # Unlike a lambda, a list's `copy` is a `Later` that can be pickled.
        return Pending([later().copy for later in self.outcomes], self.penalties)


class Rewarder:
    """Owns the rewards' workers. Use it in a `with` block."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._weights = settings.reward_weights or [1.0] * len(settings.reward)
        self._names = _distinct(function_name(reward) for reward in settings.reward)
        self._warned: set[str] = set()
        self._scorers: list[Scorer] = []
        size, seconds = settings.reward_workers or default_size(), settings.reward_timeout
        try:
            for reward in settings.reward:
                if reward == "math":
                    self._scorers.append(MathScorer(size, seconds or GRADE_SECONDS))
                elif reward == "choice":
                    self._scorers.append(ChoiceScorer())
                else:
                    self._scorers.append(UserScorer(reward, size, seconds or _USER_SECONDS))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.close()

    @property
    def wants_whole_batch(self) -> bool:
        """A function with TRL's signature is called once for each batch, as it is there."""
        return any(isinstance(scorer, UserScorer) and scorer.batched for scorer in self._scorers)

    def check(self, problems: Sequence[Problem], max_new_tokens: int | None = None) -> None:
        """Refuse data or a length limit that does not suit the rewards. It is cheap: call it before loading a model."""
        if max_new_tokens is not None and self._settings.overlong_tokens > max_new_tokens:
            raise QarlError(f"--overlong-tokens cannot be more than --max-new-tokens, which is {max_new_tokens}.")
        for scorer in self._scorers:
            scorer.check(problems)

    def submit(
        self, problems: Sequence[Problem], rollouts: Sequence[Rollout], max_new_tokens: int | None = None, step: int = 0
    ) -> Pending:
        """Start scoring rollouts in the background, with one problem for each.

        Without `max_new_tokens` there is no length penalty. `step` is the number of steps that are complete.
        """
        self.check(problems, max_new_tokens)
        penalties = [self._penalty(len(rollout.token_ids), max_new_tokens) for rollout in rollouts]
        return Pending([scorer.submit(list(problems), list(rollouts), step) for scorer in self._scorers], penalties)

    def collect(self, pending: Sequence[Pending]) -> Rewards:
        """Wait for submitted batches, and join them in order."""
        table = [[outcome for part in pending for outcome in part.outcomes[i]()] for i in range(len(self._scorers))]
        penalties = [penalty for part in pending for penalty in part.penalties]
        metrics: dict[str, float | None] = {}
        columns = []
        for name, scorer, outcomes in zip(self._names, self._scorers, table, strict=True):
            self._report_failures(name, scorer, outcomes)
            columns.append([_value(outcome, scorer.builtin) for outcome in outcomes])
            metrics |= {f"reward/{name}": _mean(columns[-1])} | _extras(f"reward/{name}", outcomes)
        rows = list(zip(*columns, strict=True))
        total = [self._sum(row) - penalty for row, penalty in zip(rows, penalties, strict=True)]
        judge = next((i for i, scorer in enumerate(self._scorers) if scorer.builtin), 0)
        metrics = {"reward/mean": _mean(total)} | metrics | _counts(table)
        if self._settings.overlong_tokens:
            metrics["reward/overlong"] = _mean(0.0 - penalty for penalty in penalties)
        return Rewards(total, penalties, [(row[judge] or 0.0) >= 1 for row in rows], metrics)

    def _sum(self, values: Sequence[float | None]) -> float:
        """A sum that lacks a failed reward is not comparable with the others of its group, so it is NaN."""
        terms = [w * x for w, x in zip(self._weights, values, strict=True) if x is not None and not math.isnan(x)]
        return sum(terms) if terms and None not in values else math.nan

    def _penalty(self, length: int, limit: int | None) -> float:
        width = self._settings.overlong_tokens
        if not width or limit is None:
            return 0.0
        return self._settings.overlong_penalty * min(max(length - (limit - width), 0) / width, 1.0)

    def _report_failures(self, name: str, scorer: Scorer, outcomes: list[Outcome]) -> None:
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        if not failures or scorer.builtin:
            return
        if len(failures) == len(outcomes):
            raise StepFailed(f"the reward {name} failed on every response:\n{failures[0].reason.rstrip()}")
        if name not in self._warned:
            self._warned.add(name)
            logger.warning(
                "the reward %s failed on %d of %d responses, which are left out. reward/failures counts them.\n%s",
                *(name, len(failures), len(outcomes), failures[0].reason.rstrip()),
            )


def _distinct(names: Iterable[str]) -> list[str]:
    taken = list(_OWN_METRICS)
    for name in names:
        options = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
        taken.append(next(option for option in options if option not in taken))
    return taken[len(_OWN_METRICS) :]


def _value(outcome: Outcome, builtin: bool) -> float | None:
    """None for a failure. An answer that a built-in grader cannot compare is wrong."""
    if builtin:
        return float(outcome is True)
    return outcome.value if isinstance(outcome, Score) else None


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.fmean(finite) if finite else None


def _extras(prefix: str, outcomes: list[Outcome]) -> dict[str, float | None]:
    values = defaultdict(list)
    for outcome in outcomes:
        for key, value in outcome.extras.items() if isinstance(outcome, Score) else ():
            values[f"{prefix}/{key}"].append(value)
    return {key: _mean(column) for key, column in values.items()}


def _counts(table: list[list[Outcome]]) -> dict[str, float | None]:
    tests: dict[str, Callable[[Outcome], bool]] = {
        "failures": lambda outcome: isinstance(outcome, Failure),
        "timeouts": lambda outcome: isinstance(outcome, Failure) and outcome.timed_out,
        "none": lambda outcome: isinstance(outcome, Score) and math.isnan(outcome.value),
        "no_answer": lambda outcome: outcome is None,
    }
    responses = list(zip(*table, strict=True))
    return {f"reward/{name}": sum(any(map(test, row)) for row in responses) for name, test in tests.items()}
