"""Sampling and grading a set of problems."""

from collections.abc import Iterable
from dataclasses import dataclass

from qarl.distributed.ranks import ALONE, Ranks
from qarl.evaluate.accuracy import Summary, summarize
from qarl.evaluate.paired import Scores, by_problem, problem_key
from qarl.records import Problem, Rollout
from qarl.rewards.rewarder import Rewarder, Rewards

Encoded = list[tuple[Problem, list[int]]]
"""Problems with their prompts' token ids."""


@dataclass(frozen=True)
class Evaluation:
    """Each list, those of `rewards` too, has an item for each response."""

    problems: list[Problem]
    rollouts: list[Rollout]
    rewards: Rewards
    """Without any length penalty."""
    summary: Summary

    def scores(self, by_accuracy: bool) -> Scores:
        keys = [problem_key(problem.prompt, problem.answer) for problem in self.problems]
        return by_problem(keys, self.rewards.correct if by_accuracy else self.rewards.total)


def in_order(groups: Iterable[tuple[int, list[Rollout]]]) -> list[Rollout]:
    """A sampler's stream as a flat list, prompt by prompt."""
    by_index = dict(groups)
    return [rollout for index in sorted(by_index) for rollout in by_index[index]]


def grade_rollouts(
    rewarder: Rewarder, problems: Encoded, rollouts: list[Rollout], samples: int, step: int = 0, ranks: Ranks = ALONE
) -> Evaluation:
    """`rollouts` holds `samples` for each of this rank's share of the problems. The result covers all ranks."""
    repeated = [problem for problem, _ in problems for _ in range(samples)]
    share = ranks.share(len(problems))
    own = repeated[share.start * samples : share.stop * samples]
    pending = rewarder.submit(own, rollouts, step=step)
    rewards = rewarder.collect(ranks.gather(pending.settled()))

    correct = [rewards.correct[start : start + samples] for start in range(0, len(repeated), samples)]
    keys = [problem_key(problem.prompt, problem.answer) for problem, _ in problems]
    return Evaluation(repeated, ranks.join(rollouts), rewards, summarize(correct, keys))
