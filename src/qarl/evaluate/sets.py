"""Evaluating a model on sets of problems, outside training."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from qarl.data.loading import ProblemSet, load_evaluation
from qarl.data.prompts import encode_problems, prompt_room
from qarl.episodes.host import Host, open_host
from qarl.errors import QarlError
from qarl.evaluate.grading import Encoded, Evaluation, episode_figures, grade_rollouts
from qarl.evaluate.paired import paired_difference
from qarl.evaluate.settings import EvalSetSettings
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.footprint import require_room_to_sample
from qarl.model.plan import make_plan
from qarl.records import Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.sample.episodes import Episodes
from qarl.sample.generate import in_order
from qarl.sample.policy import Policy
from qarl.sample.sampling import Sampling
from qarl.sample.settings import MOST_RESPONSES
from qarl.settings import only

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10.0
_SHOWN_SETTINGS = ("scheme", "samples_per_prompt", "temperature", "top_k", "top_p", "max_new_tokens", "seed")


class _Candidate:
    """A model to evaluate. Making one checks all that is cheap to check, and reads no weights."""

    def __init__(self, model: str, settings: EvalSetSettings, sets: dict[str, ProblemSet], host: Host | None) -> None:
        self.settings = settings
        self.folder = folder = ModelFolder(model)
        plan = make_plan(folder.config, settings.quant)
        require_room_to_sample(folder.config, plan, select_kernels(settings.hardware.device, plan.values()))
        room = prompt_room(folder.config.max_positions, settings.sampling.max_new_tokens)
        self.episodes = Episodes(host, folder, settings.prompts) if host else None
        self.sets = {}
        for name, problems in sets.items():
            self.sets[name] = encode_problems(problems, folder.tokenizer, settings.prompts, room)

    def evaluate(self, rewarder: Rewarder) -> dict[str, Evaluation]:
        policy = Policy.of(self.folder, self.settings)
        sampling = Sampling.taken_from(self.settings.sampling, samples=self.settings.sampling.samples_per_prompt)
        evaluations = {}
        for name, problems in self.sets.items():
            rollouts = in_order(_sample(policy, self.episodes, name, problems, sampling))
            evaluations[name] = evaluation = grade_rollouts(rewarder, problems, rollouts, sampling.samples)
            if evaluation.rewards.has_accuracy:
                logger.info("%s: accuracy %.1f%%", name, 100 * evaluation.summary.accuracy)
        return evaluations


def evaluate_sets(
    model: str, settings: EvalSetSettings, against: tuple[str, EvalSetSettings] | None = None
) -> dict[str, Any]:
    """The JSON of `qarl eval`. One model is in memory at a time."""
    sets = _load_sets(settings)
    with (
        open_host(settings.episodes, settings.rewards) as host,
        Rewarder(settings.rewards, environment_rewards=bool(host and host.description.has_reward)) as rewarder,
    ):
        for problem_set in sets.values():
            rewarder.check(problem_set.problems)
            if settings.episodes.environment is None:
                rewarder.check_without_environment(problem_set.problems)
        first = _Candidate(model, settings, sets, host)
        second = _Candidate(*against, sets, host) if against else None
        if second and second.settings.prompts != settings.prompts:
            logger.warning("each model is asked with its own prompt settings, and those differ.")
        evaluations = first.evaluate(rewarder)
        others = second.evaluate(rewarder) if second else {}

    results = {}
    for name, evaluation in evaluations.items():
        results[name] = _figures(evaluation) | {"skipped": len(sets[name]) - len(first.sets[name])}
        if name in others:
            results[name] |= _comparison(evaluation, others[name])
    result = {"model": model, **only(settings.values(), _SHOWN_SETTINGS), "sets": results}
    if against:
        result["against"] = {"model": against[0], "scheme": against[1].quant.scheme}
    return result


def _load_sets(settings: EvalSetSettings) -> dict[str, ProblemSet]:
    sets = {}
    are_games = settings.episodes.environment is not None
    for name, loaded in load_evaluation(settings.data, settings.rewards.needs_answer, keep_repeats=are_games).items():
        sets[name] = replace(loaded, problems=loaded.problems[: settings.sampling.max_problems])
        if len(sets[name]) * settings.sampling.samples_per_prompt > MOST_RESPONSES:
            raise QarlError(
                f"a set gets at most {MOST_RESPONSES:,} responses. Lower --samples-per-prompt or --max-problems."
            )
    return sets


def _sample(
    policy: Policy, episodes: Episodes | None, name: str, problems: Encoded, sampling: Sampling
) -> Iterator[tuple[int, list[Rollout]]]:
    """The policy's stream, with a line of progress now and then."""
    logger.info("%s: sampling %d problems", name, len(problems))
    prompts = [ids for _, ids in problems]
    groups = policy.stream(prompts, sampling, [problem for problem, _ in problems], episodes)
    last_shown = time.monotonic()
    for done, group in enumerate(groups, start=1):
        yield group
        if time.monotonic() - last_shown >= _PROGRESS_SECONDS:
            logger.info("%s: %d/%d problems", name, done, len(problems))
            last_shown = time.monotonic()


def _figures(evaluation: Evaluation) -> dict[str, Any]:
    summary, rollouts = evaluation.summary, evaluation.rollouts
    return {
        "problems": summary.problems,
        "graded": evaluation.rewards.has_accuracy,
        "accuracy": summary.accuracy,
        "interval": list(summary.interval),
        "pass_at": {str(k): value for k, value in summary.pass_at.items()},
        "length": fmean(rollout.length for rollout in rollouts),
        "truncated": fmean(not rollout.finished for rollout in rollouts),
        "reward": {name.removeprefix("reward/"): value for name, value in evaluation.rewards.metrics.items()},
        **episode_figures(rollouts),
    }


def _comparison(ours: Evaluation, other: Evaluation) -> dict[str, Any]:
    """In accuracy, or in mean reward where the reward does not say what is correct."""
    by_accuracy = ours.rewards.has_accuracy
    difference = paired_difference(other.scores(by_accuracy), ours.scores(by_accuracy))
    figures = {"against": _figures(other), "difference": None, "difference_interval": None, "paired_problems": 0}
    if difference is None:
        return figures
    return figures | {
        "difference": difference.mean,
        "difference_interval": list(difference.interval),
        "paired_problems": difference.problems,
    }
