"""Sampling and grading a set of problems."""

from collections.abc import Callable
from dataclasses import dataclass

from qarl.distributed.ranks import ALONE, Ranks
from qarl.evaluate.accuracy import Summary, summarize
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.sample.sampling import Sampling

Encoded = list[tuple[Problem, list[int]]]


@dataclass(frozen=True)
class Evaluation:
    summary: Summary
    rollouts: list[Rollout]
    correct: list[bool]
    reward: float | None
    """The mean, without any length penalty."""
    metrics: dict[str, float | None]
    """Each reward's mean, and the counts of failures and of responses with no answer."""


def evaluate(
    generate: Callable[[list[list[int]], Sampling], list[Rollout]],
    rewarder: Rewarder,
    problems: Encoded,
    sampling: Sampling,
    ranks: Ranks = ALONE,
) -> Evaluation:
    share = ranks.share(len(problems))
    rollouts = generate([ids for _, ids in problems[share]], sampling.model_copy(update={"first_prompt": share.start}))
    return grade_rollouts(rewarder, problems[share], rollouts, sampling.samples, ranks)


def grade_rollouts(
    rewarder: Rewarder, problems: Encoded, rollouts: list[Rollout], n: int, ranks: Ranks = ALONE
) -> Evaluation:
    """`rollouts` holds `n` for each of this rank's problems, problem by problem. The result covers all ranks."""
    pending = rewarder.submit([problem for problem, _ in problems for _ in range(n)], rollouts)
    rewards, rollouts = rewarder.collect(ranks.gather(pending.settled())), ranks.join(rollouts)
    summary = summarize([rewards.correct[start : start + n] for start in range(0, len(rollouts), n)])
    return Evaluation(summary, rollouts, rewards.correct, rewards.metrics["reward/mean"], rewards.metrics)
