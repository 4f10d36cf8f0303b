"""One step's experience: its responses and their rewards."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.learn.advantages import group_advantages
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Pending, Rewarder, Rewards
from qarl.sample.generate import in_order
from qarl.training.clock import Clock
from qarl.training.dataset import Batch
from qarl.training.error_tokens import Span, find_errors
from qarl.training.settings import LoopSettings


@dataclass(frozen=True)
class Collector:
    """What every step's experience is collected with."""

    rewarder: Rewarder
    settings: LoopSettings
    dynamic_sampling: bool
    max_new_tokens: int
    ranks: Ranks

    def begin(self, step: int, clock: Clock) -> "Experience":
        return Experience(self, step, clock)


class Experience:
    """Each rank samples and grades its share of a batch. Then all of them hold the whole.

    The lists have an item for each response, group by group.
    """

    graded: Rewards
    rewards: Tensor
    """`[groups, samples]`, as training uses them. NaN leaves a response out of its group."""

    def __init__(self, collector: Collector, step: int, clock: Clock) -> None:
        self.problems: list[Problem] = []
        self.rollouts: list[Rollout] = []
        self.errors: list[list[Span]] = []
        self._collector = collector
        self._settings = collector.settings
        self._step = step
        self._clock = clock
        self._pending: list[Pending] = []
        self._batches = 0

    def needs_more(self) -> bool:
        if self._batches == 0:
            return True
        if not self._collector.dynamic_sampling or self._batches > self._settings.resample_rounds:
            return False
        return int(self.informative().sum()) < self._settings.prompts_per_step

    def grade(self, batch: Batch, groups: Iterable[tuple[int, list[Rollout]]]) -> None:
        """Add a batch. `groups` is the sampler's stream, so early groups are graded while later ones are sampled."""
        ranks = self._collector.ranks
        with self._clock.timing("rollout"):
            rollouts, submitted = self._submit(batch.own_problems, groups)
            self.problems += self._for_each_sample(batch.problems)
            self.rollouts += ranks.join(rollouts)
            self.errors += ranks.join([find_errors(rollout.text) for rollout in rollouts])
        with self._clock.timing("reward"):
            self._pending += ranks.join([pending.settled() for pending in submitted])
            self.graded = self._collector.rewarder.collect(self._pending)
        self.rewards = self._after_truncation(self.graded)
        self._batches += 1

    def informative(self) -> Tensor:
        """For each group, whether its responses differ in reward."""
        return group_advantages(self.rewards).any(1)

    def split(self, advantages: Tensor) -> Iterator[tuple[list[Rollout], Tensor]]:
        """The responses to train on and their advantages, in a part for each update."""
        # After dynamic sampling there are too many groups. Keep informative ones, and fill up with the others.
        ranked = self.informative().argsort(descending=True, stable=True)
        kept = ranked[: self._settings.prompts_per_step].sort().values
        indices = torch.arange(advantages.numel()).view(advantages.shape)[kept].flatten()
        for part in indices.tensor_split(self._settings.updates_per_step):
            yield [self.rollouts[index] for index in part.tolist()], advantages.flatten()[part]

    def _submit(
        self, problems: list[Problem], groups: Iterable[tuple[int, list[Rollout]]]
    ) -> tuple[list[Rollout], list[Pending]]:
        """This rank's rollouts in order, and their grading, which has begun."""
        rewarder = self._collector.rewarder

        def submit(problems: list[Problem], rollouts: list[Rollout]) -> Pending:
            repeated = self._for_each_sample(problems)
            return rewarder.submit(repeated, rollouts, self._collector.max_new_tokens, self._step - 1)

        finished, pending = {}, {}
        for index, group in groups:
            finished[index] = group
            if not rewarder.wants_whole_batch:
                pending[index] = submit([problems[index]], group)
        rollouts = in_order(finished.items())
        if pending:
            return rollouts, [pending[index] for index in sorted(pending)]
        return rollouts, [submit(problems, rollouts)]

    def _for_each_sample(self, problems: list[Problem]) -> list[Problem]:
        return [problem for problem in problems for _ in range(self._settings.samples_per_prompt)]

    def _after_truncation(self, graded: Rewards) -> Tensor:
        rewards = torch.tensor(graded.total, dtype=torch.float64)
        # A failed episode has no reward, and must not get one for being cut off.
        finished = torch.tensor([rollout.finished or bool(rollout.failure) for rollout in self.rollouts])
        if self._settings.truncated == "zero":
            penalties = rewards.new_tensor(graded.penalties)
            rewards = rewards.where(finished, 0.0 - penalties)
        elif self._settings.truncated == "mask":
            rewards = rewards.where(finished, math.nan)
        return rewards.view(-1, self._settings.samples_per_prompt)
