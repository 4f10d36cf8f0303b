"""Noticing, as a run goes on, that a user's reward gives it nothing to learn from."""

import logging
import math
from collections.abc import Mapping, Sequence

from qarl.errors import StepFailed
from qarl.rewards.outcomes import Failure, Outcome, Score

logger = logging.getLogger(__name__)

_RESPONSES_TO_JUDGE = 8
"""A reward must give one value to this many responses before it gets a warning."""
# A batch may rightly hold only rows to which no reward applies, so a run stops after several in a row.
_UNSCORED_BATCHES_AT_START = 3
_UNSCORED_BATCHES_LATER = 20


class RewardWatch:
    """Warns once of each problem, and raises `StepFailed` where going on is pointless."""

    def __init__(self, advice: Mapping[str, str]) -> None:
        self._advice = advice
        """For each of the user's rewards, by name: the likely reason why it would give one value to everything."""
        self._have_failed: set[str] = set()
        self._first_values: dict[str, list[float]] = {name: [] for name in advice}
        self._unscored_batches = 0
        self._unscored_limit = _UNSCORED_BATCHES_AT_START

    def observe(self, outcomes: Mapping[str, Sequence[Outcome]], total: Sequence[float]) -> None:
        if not total:
            return
        for name in self._advice:
            called = [outcome for outcome in outcomes[name] if not _is_failed_episode(outcome)]
            self._watch_failures(name, called)
            self._watch_values(name, called)
        self._watch_total(outcomes, total)

    def _watch_failures(self, name: str, outcomes: Sequence[Outcome]) -> None:
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        if not failures:
            return
        if any(failure.abandoned for failure in failures):
            raise StepFailed(f"the run was asked to stop, and did not wait for the reward {name}.")
        reason = failures[0].reason.rstrip()
        if len(failures) == len(outcomes):
            raise StepFailed(f"the reward {name} failed on every response:\n{reason}")
        if name not in self._have_failed:
            self._have_failed.add(name)
            problem = f"failed on {len(failures)} of {len(outcomes)} responses, which are left out"
            logger.warning("the reward %s %s. reward/failures counts them.\n%s", name, problem, reason)

    def _watch_values(self, name: str, outcomes: Sequence[Outcome]) -> None:
        """Judge a reward once, by its first batches."""
        values = self._first_values[name]
        if len(values) >= _RESPONSES_TO_JUDGE:
            return
        values += [outcome.value for outcome in outcomes if isinstance(outcome, Score)]
        if len(values) < _RESPONSES_TO_JUDGE:
            return
        if all(math.isnan(value) for value in values):
            problem = f"None or NaN to all {len(values)} responses so far, which means that it does not apply to them."
        elif all(value == values[0] for value in values):
            problem = f"{values[0]:g} to all {len(values)} responses so far. {self._advice[name]}"
        else:
            return
        logger.warning("the reward %s has given %s", name, problem)

    def _watch_total(self, outcomes: Mapping[str, Sequence[Outcome]], total: Sequence[float]) -> None:
        if not all(math.isnan(value) for value in total):
            self._unscored_batches = 0
            self._unscored_limit = _UNSCORED_BATCHES_LATER
            return
        self._unscored_batches += 1
        if self._unscored_batches < self._unscored_limit:
            return
        batches = f"{self._unscored_batches} batches in a row, so there is nothing to learn from."
        of_one_reward = next(iter(outcomes.values()))
        last = of_one_reward[-1]
        if isinstance(last, Failure) and last.of_episode:
            raise StepFailed(f"every episode failed in {batches} The last one's reason:\n{last.reason}")
        raise StepFailed(
            f"the reward {' and '.join(self._advice or outcomes)} gave NaN or None to every response of {batches} "
            "Those values mean that a reward does not apply. Return 0 for a wrong response."
        )


def _is_failed_episode(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.of_episode
