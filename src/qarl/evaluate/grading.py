"""Sampling and grading a set of problems."""

from dataclasses import dataclass
from statistics import fmean

from qarl.distributed.ranks import ALONE, Ranks
from qarl.evaluate.accuracy import Summary, summarize
from qarl.evaluate.paired import Scores, by_problem, problem_key, row_hash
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
        keys = list(map(_key, self.problems, self.rollouts))
        return by_problem(keys, self.rewards.correct if by_accuracy else self.rewards.total)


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
    all_rollouts = ranks.join(rollouts)
    keys = list(map(_key, repeated[::samples], all_rollouts[::samples]))
    return Evaluation(repeated, all_rollouts, rewards, summarize(correct, keys))


def episode_figures(rollouts: list[Rollout]) -> dict[str, float]:
    """The mean number of turns, and counts over all the episodes. Empty for single turns."""
    logs = [rollout.episode for rollout in rollouts if rollout.episode]
    if not logs:
        return {}
    return {
        "turns": fmean(len(log.turn_lengths) for log in logs),
        "calls": sum(log.calls for log in logs),
        "failed_calls": sum(log.failed_calls for log in logs),
        "cut_observations": sum(log.cut_observations for log in logs),
        "failures": sum(log.failure is not None for log in logs),
    }


def _key(problem: Problem, rollout: Rollout) -> str:
    return problem_key(problem.prompt, problem.answer, row_hash(problem) if rollout.episode else None)
