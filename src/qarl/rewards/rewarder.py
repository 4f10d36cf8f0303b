"""Rewards for a batch of responses: several are weighted and summed, and each is logged."""

import logging
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Self

from qarl.errors import QarlError
from qarl.records import Problem, Rollout
from qarl.rewards.outcomes import MAX_REWARD, Batch, Failure, Outcome, Response, Score
from qarl.rewards.scorers import EnvironmentScorer, GraderScorer, PendingOutcome, Scorer
from qarl.rewards.settings import GRADERS, RewardSettings
from qarl.rewards.user_rewards import column_names
from qarl.rewards.user_scorer import UserScorer
from qarl.rewards.watch import RewardWatch
from qarl.user_code import UserFunction, function_name

logger = logging.getLogger(__name__)

_RESERVED_NAMES = ("mean", "failures", "timeouts", "none", "no_answer", "overlong")
"""`reward/NAME` is one of qarl's own metrics for each of these."""

_ENVIRONMENT = "environment"
_WAKE_SECONDS = 0.5

OutcomeTable = dict[str, list[Outcome]]
"""For each reward, by name, its outcome for each response."""


@dataclass(frozen=True)
class Rewards:
    """Each list has an item for each response."""

    total: list[float]
    """What training uses. NaN where no reward applied, or a user's reward failed."""
    penalties: list[float]
    """What the length penalty took from each total."""
    correct: list[bool]
    """Whether the first built-in grader, or else verl's `acc`, or else the first reward, gave 1 or more."""
    has_accuracy: bool
    """False with no built-in grader and no `acc`. The share of `correct` should then not be called accuracy."""
    scores: dict[str, list[float | None]]
    """Each reward's own score, before weighting. None where it failed or did not apply."""
    extras: list[dict[str, Any]]
    """The columns of TRL's `log_extra` and the other keys of verl's dict, as JSON data."""
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class Pending:
    """A submitted batch, whose outcomes may still be being computed."""

    outcomes: Mapping[str, Sequence[PendingOutcome]]
    penalties: list[float]

    def settled(self) -> "Pending":
        """Wait for the outcomes. The result can be sent to another rank."""
        return Pending({name: _wait(outcomes) for name, outcomes in self.outcomes.items()}, self.penalties)


class Rewarder:
    """Owns the rewards' workers. Use it in a `with` block."""

    def __init__(self, settings: RewardSettings, environment_rewards: bool = False) -> None:
        """With `environment_rewards`, each rollout's own reward is one more, named `environment`, with weight 1."""
        if not settings.reward and not environment_rewards:
            raise QarlError("there is no reward. Give --reward, or an --environment that has `get_reward` or `step`.")
        self.interrupted: Callable[[], bool] = lambda: False
        """Whether the run has been asked to stop. A user's reward that hangs is then not waited for."""
        self.max_steps = 1
        """The run's length, for TRL's `trainer_state`."""
        self.steps_per_epoch = 1.0
        """The steps in one pass over the training data, for TRL's `trainer_state`."""

        self._settings = settings
        names = _distinct_names(settings.reward, taken=[_ENVIRONMENT] if environment_rewards else [])
        self._weights = dict(zip(names, settings.reward_weights or [1.0] * len(names), strict=True))
        self._scorers: dict[str, Scorer] = {}
        if environment_rewards:
            self._weights[_ENVIRONMENT] = 1.0
            self._scorers[_ENVIRONMENT] = EnvironmentScorer()
        try:
            for name, reward in zip(names, settings.reward, strict=True):
                if reward in GRADERS:
                    self._scorers[name] = GraderScorer(str(reward), settings)
                else:
                    self._scorers[name] = UserScorer(reward, settings, lambda: self.interrupted())
        except BaseException:
            self.close()
            raise
        self._user_scorers = {name: each for name, each in self._scorers.items() if isinstance(each, UserScorer)}
        self._watch = RewardWatch({name: each.advice_if_constant for name, each in self._user_scorers.items()})
        for name in settings.reward_kwargs:
            if not any(scorer.signature.accepts(name) for scorer in self._user_scorers.values()):
                logger.warning("--reward-kwargs gives `%s`, but no reward has an argument of that name.", name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()

    @property
    def wants_whole_batch(self) -> bool:
        """A function that takes lists is called once for each batch, as it is in TRL and verl."""
        return any(scorer.wants_whole_batch for scorer in self._scorers.values())

    @property
    def graders(self) -> list[str]:
        """The names of the rewards that are built-in graders."""
        return [name for name, scorer in self._scorers.items() if scorer.builtin]

    def check(self, problems: Sequence[Problem], max_new_tokens: int | None = None) -> None:
        """Refuse data or a length limit that does not suit the rewards. It is cheap: call it before loading a model."""
        if max_new_tokens is not None and self._settings.overlong_tokens > max_new_tokens:
            raise QarlError(f"--overlong-tokens cannot be more than --max-new-tokens, which is {max_new_tokens}.")
        for scorer in self._scorers.values():
            scorer.check(problems)

    def check_without_environment(self, problems: Sequence[Problem]) -> None:
        """For a run without an environment: refuse a reward that cannot do without its instances."""
        for name, scorer in self._user_scorers.items():
            if "environments" in scorer.signature.required_columns and "environments" not in column_names(problems):
                raise QarlError(f"the reward {name} takes `environments`, but there are none. Give --environment.")

    def submit(
        self, problems: Sequence[Problem], rollouts: Sequence[Rollout], max_new_tokens: int | None = None, step: int = 0
    ) -> Pending:
        """Start scoring rollouts in the background, with one problem for each.

        Without `max_new_tokens` there is no length penalty. `step` is the number of steps that are complete.
        """
        self.check(problems, max_new_tokens)
        responses, penalties = [], []
        for problem, rollout in zip(problems, rollouts, strict=True):
            longest_turn = max(rollout.episode.turn_lengths) if rollout.episode else len(rollout.token_ids)
            penalties.append(self._length_penalty(longest_turn, max_new_tokens))
            if not rollout.failure:
                responses.append(_response(problem, rollout))
        batch = Batch(responses, self._trainer_state(step), column_names(problems))
        outcomes = {}
        for name, scorer in self._scorers.items():
            scored = iter(scorer.submit(batch))
            outcomes[name] = [_failure_of(rollout) or next(scored) for rollout in rollouts]
        return Pending(outcomes, penalties)

    def collect(self, pending: Sequence[Pending]) -> Rewards:
        """Wait for submitted batches, and join them in order. Raises `StepFailed` if they teach nothing."""
        table: OutcomeTable = {name: [] for name in self._scorers}
        penalties: list[float] = []
        for part in pending:
            penalties += part.penalties
            for name, outcomes in part.outcomes.items():
                table[name] += _wait(outcomes)
        for scorer in self._user_scorers.values():
            scorer.try_again()
        rewards = self._combine(table, penalties)
        self._watch.observe(table, rewards.total)
        return rewards

    def try_out(self, responses: list[Response], graders_only: bool = False) -> OutcomeTable:
        """Score made-up responses. Nothing is logged, and they play no part in later warnings."""
        columns = column_names(response.problem for response in responses)
        batch = Batch(responses, self._trainer_state(0), columns, is_trial=True)
        names = self.graders if graders_only else self._scorers
        return {name: _wait(self._scorers[name].submit(batch)) for name in names}

    def weighted_sum(self, table: OutcomeTable, index: int) -> float:
        """One response's reward. A sum that lacks a failed reward cannot be compared with others, so it is NaN."""
        terms = []
        for name, outcomes in table.items():
            score = self._score(name, outcomes[index])
            if score is not None:
                terms.append(self._weights[name] * score)
            elif isinstance(outcomes[index], Failure):
                return math.nan
        return sum(terms) if terms else math.nan

    def _trainer_state(self, step: int) -> dict[str, Any]:
        return {
            "global_step": step,
            "max_steps": self.max_steps,
            "epoch": step / self.steps_per_epoch,
            "num_train_epochs": math.ceil(self.max_steps / self.steps_per_epoch),
            "is_world_process_zero": os.environ.get("RANK", "0") == "0",
            "is_local_process_zero": os.environ.get("LOCAL_RANK", "0") == "0",
        }

    def _length_penalty(self, length: int, max_new_tokens: int | None) -> float:
        """DAPO's penalty, which grows from 0 to its full size over the last `overlong_tokens` tokens."""
        ramp = self._settings.overlong_tokens
        if not ramp or max_new_tokens is None:
            return 0.0
        excess = max(length - (max_new_tokens - ramp), 0)
        return self._settings.overlong_penalty * min(excess / ramp, 1.0)

    def _score(self, name: str, outcome: Outcome) -> float | None:
        if isinstance(outcome, Failure):
            # An answer that a built-in grader cannot compare in time is wrong.
            return 0.0 if self._scorers[name].builtin and not outcome.of_episode else None
        return None if math.isnan(outcome.value) else outcome.value

    def _combine(self, table: OutcomeTable, penalties: list[float]) -> Rewards:
        total = [self.weighted_sum(table, index) - penalty for index, penalty in enumerate(penalties)]
        scores = {}
        metrics = {"reward/mean": _mean(total)}
        for name, outcomes in table.items():
            scores[name] = [self._score(name, outcome) for outcome in outcomes]
            metrics[f"reward/{name}"] = _mean(scores[name])
            metrics |= _logged_metrics(name, outcomes)
        metrics |= _counts(table)
        if self._settings.overlong_tokens:
            metrics["reward/overlong"] = _mean(0.0 - penalty for penalty in penalties)

        accuracies = scores[self.graders[0]] if self.graders else _verl_accuracies(table)
        first_reward = next(iter(scores.values()))
        correct = [value is not None and value >= 1 for value in accuracies or first_reward]
        extras = [_extras(table, index) for index in range(len(total))]
        return Rewards(total, penalties, correct, accuracies is not None, scores, extras, metrics)


def _response(problem: Problem, rollout: Rollout) -> Response:
    response = Response(problem, rollout.text, rollout.raw_text, rollout.prompt_text, list(rollout.token_ids))
    if rollout.episode is None:
        return response
    turns = rollout.messages[rollout.episode.prompt_messages :]
    return replace(response, turns=turns, environment=rollout.episode.snapshot, environment_reward=rollout.reward)


def _failure_of(rollout: Rollout) -> Failure | None:
    """An episode that failed is not scored: this is its outcome under every reward."""
    return Failure(rollout.failure, of_episode=True) if rollout.failure else None


def _wait(outcomes: Sequence[PendingOutcome]) -> list[Outcome]:
    futures = [outcome for outcome in outcomes if isinstance(outcome, Future)]
    # Wake now and then: Python handles a signal only while this thread runs, and a wait need not be woken by one.
    while wait(futures, timeout=_WAKE_SECONDS).not_done:
        pass
    return [outcome.result() if isinstance(outcome, Future) else outcome for outcome in outcomes]


def _distinct_names(rewards: Iterable[UserFunction], taken: list[str]) -> list[str]:
    """Each reward's name in the metrics. A name that is taken becomes NAME_2, NAME_3 and so on."""
    names: list[str] = []
    for reward in rewards:
        name = function_name(reward)
        number = 1
        while name in (*names, *taken, *_RESERVED_NAMES):
            number += 1
            name = f"{function_name(reward)}_{number}"
        names.append(name)
    return names


def _mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are numbers, and small enough to add up."""
    numbers = [value for value in values if value is not None and abs(value) <= MAX_REWARD**2]
    return statistics.fmean(numbers) if numbers else None


def _verl_accuracies(table: OutcomeTable) -> list[float | None] | None:
    """The `acc` of each response, from the first reward that gives that key."""
    for outcomes in table.values():
        accuracies: list[float | None] = []
        for outcome in outcomes:
            accuracy = outcome.extras.get("acc") if isinstance(outcome, Score) else None
            accuracies.append(accuracy if isinstance(accuracy, int | float) else None)
        if any(accuracy is not None for accuracy in accuracies):
            return accuracies
    return None


def _extras(table: OutcomeTable, index: int) -> dict[str, Any]:
    """One response's extras. A key that an earlier reward has used becomes REWARD/KEY."""
    extras: dict[str, Any] = {}
    for name, outcomes in table.items():
        outcome = outcomes[index]
        if isinstance(outcome, Score):
            for key, value in outcome.extras.items():
                extras[f"{name}/{key}" if key in extras else key] = value
    return extras


def _logged_metrics(name: str, outcomes: list[Outcome]) -> dict[str, float | None]:
    logged = defaultdict(list)
    for outcome in outcomes:
        if isinstance(outcome, Score):
            for key, value in outcome.metrics.items():
                logged[key].append(value)
    return {f"reward/{name}/{key}": _mean(values) for key, values in logged.items()}


def _counts(table: OutcomeTable) -> dict[str, int]:
    """The number of responses on which some reward failed, ran out of time, did not apply or found no answer."""
    counts = dict.fromkeys(("reward/failures", "reward/timeouts", "reward/none", "reward/no_answer"), 0)
    for outcomes in zip(*table.values(), strict=True):
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        scores = [outcome for outcome in outcomes if isinstance(outcome, Score)]
        counts["reward/failures"] += bool(failures)
        counts["reward/timeouts"] += any(failure.timed_out for failure in failures)
        counts["reward/none"] += any(math.isnan(score.value) for score in scores)
        counts["reward/no_answer"] += any(score.no_answer for score in scores)
    return counts
