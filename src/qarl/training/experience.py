"""One step's experience: sample, grade, and compare each response with its group."""

import math
from dataclasses import asdict, dataclass
from statistics import fmean

import torch
from torch import Tensor

from qarl.data.order import take
from qarl.distributed.ranks import Ranks
from qarl.evaluate.grading import Encoded
from qarl.learn.advantages import group_advantages
from qarl.learn.objectives import Objective
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Pending, Rewarder, Rewards
from qarl.run.logs import Row
from qarl.sample.sampler import Sampler
from qarl.sample.sampling import Sampling
from qarl.training.clock import Clock
from qarl.training.error_tokens import Span, error_metrics, find_errors
from qarl.training.settings import TrainSettings


@dataclass(frozen=True)
class Experience:
    rollouts: list[Rollout]
    """Those to train on, group by group."""
    advantages: Tensor
    metrics: Row
    rows: list[Row]
    """Every sampled response, for the run folder."""


@dataclass(frozen=True)
class _Group:
    problem: Problem
    rollouts: list[Rollout]
    errors: list[list[Span]]


class Collector:
    """Each rank samples and grades its share of a step's groups. Then all of them hold the same experience."""

    def __init__(
        self,
        sampler: Sampler,
        rewarder: Rewarder,
        problems: Encoded,
        objective: Objective,
        settings: TrainSettings,
        ranks: Ranks,
    ) -> None:
        self.sampler, self.rewarder, self.problems, self.settings = sampler, rewarder, problems, settings
        self.objective, self.ranks = objective, ranks
        self.cursor = 0
        """How many problems the steps so far have used."""
        dynamic = objective.dynamic_sampling if settings.dynamic_sampling is None else settings.dynamic_sampling
        self.rounds = 1 + (settings.resample_rounds if dynamic else 0)

    def collect(self, step: int, clock: Clock) -> Experience:
        wanted = self.settings.prompts_per_step
        groups: list[_Group] = []
        pending: list[Pending] = []
        for _ in range(self.rounds):
            with clock.timing("rollout"):
                sampled, submitted = self._sample(step, first=len(groups))
            groups += sampled
            with clock.timing("reward"):
                pending += self.ranks.join([part.settled() for part in submitted])
                rewards = self.rewarder.collect(pending)
            values = self._values(rewards, groups)
            advantages = group_advantages(values, self.objective.scale_by_std)
            if advantages.any(1).sum() >= wanted:
                break
        self.cursor += len(groups)
        # Informative groups come first, and all-equal ones fill what is left.
        kept = sorted(advantages.any(1).argsort(descending=True, stable=True)[:wanted].tolist())
        metrics, rows = _describe(step, groups, values, advantages)
        return Experience(_flat([groups[i] for i in kept]), advantages[kept].flatten(), rewards.metrics | metrics, rows)

    def _sample(self, step: int, first: int) -> tuple[list[_Group], list[Pending]]:
        """All ranks' groups, and this rank's grading, which overlaps sampling unless a reward wants a whole batch."""
        settings, share = self.settings, self.ranks.share(self.settings.prompts_per_step)
        order = take(len(self.problems), settings.seed, self.cursor + first, settings.prompts_per_step)
        batch = [self.problems[i] for i in order]
        problems, prompts = [problem for problem, _ in batch[share]], [ids for _, ids in batch[share]]
        sampling = Sampling.taken_from(
            settings, samples=settings.samples_per_prompt, step=step, first_prompt=first + share.start
        )
        finished, pending = {}, {}
        for index, rollouts in self.sampler.stream(prompts, sampling):
            finished[index] = rollouts
            if not self.rewarder.wants_whole_batch:
                pending[index] = self._submit([problems[index]], [rollouts], step)
        own = [finished[index] for index in range(len(prompts))]
        submitted = [pending[index] for index in sorted(pending)] or [self._submit(problems, own, step)]
        joined = self.ranks.join([(rollouts, [find_errors(each.text) for each in rollouts]) for rollouts in own])
        return [_Group(problem, *group) for (problem, _), group in zip(batch, joined, strict=True)], submitted

    def _submit(self, problems: list[Problem], groups: list[list[Rollout]], step: int) -> Pending:
        repeated = [problem for problem in problems for _ in range(self.settings.samples_per_prompt)]
        rollouts = [rollout for group in groups for rollout in group]
        return self.rewarder.submit(repeated, rollouts, self.settings.max_new_tokens, step - 1)

    def _values(self, rewards: Rewards, groups: list[_Group]) -> Tensor:
        """The `[groups, samples]` rewards that training uses. NaN leaves a response out of its group."""
        values = torch.tensor(rewards.total, dtype=torch.float64)
        finished = torch.tensor([rollout.finished for rollout in _flat(groups)])
        if self.settings.truncated == "zero":
            values = values.where(finished, 0.0 - values.new_tensor(rewards.penalties))
        elif self.settings.truncated == "mask":
            values = values.where(finished, math.nan)
        return values.view(len(groups), -1)


def _flat(groups: list[_Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def _describe(step: int, groups: list[_Group], values: Tensor, advantages: Tensor) -> tuple[Row, list[Row]]:
    """The metrics of everything sampled, and a row for each response."""
    rollouts, samples = _flat(groups), values.shape[1]
    lengths = [len(rollout.token_ids) for rollout in rollouts]
    spans = [errors for group in groups for errors in group.errors]
    metrics = {
        "reward/mean": None if values.isnan().all() else values.nanmean().item(),
        "response/length": fmean(lengths),
        "response/truncated": fmean(not rollout.finished for rollout in rollouts),
        "entropy": fmean([rollout.entropy for rollout in rollouts], lengths),
        "tokens/generated": sum(lengths),
        "groups/sampled": len(groups),
        "groups/informative": advantages.any(1).double().mean().item(),
    }
    scored = zip(rollouts, values.flatten().tolist(), advantages.flatten().tolist(), strict=True)
    rows = [
        {
            "step": step,
            "group": i // samples,
            "prompt": groups[i // samples].problem.prompt,
            "answer": groups[i // samples].problem.answer,
            "response": rollout.text,
            "reward": reward,
            "advantage": advantage,
            "finished": rollout.finished,
            "tokens": lengths[i],
            "errors": [asdict(span) for span in spans[i]],
        }
        for i, (rollout, reward, advantage) in enumerate(scored)
    ]
    return metrics | error_metrics(spans), rows
