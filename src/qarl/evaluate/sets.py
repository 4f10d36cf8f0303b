"""Evaluating a model on sets of problems, outside training."""

import logging
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from pydantic import Field

from qarl.data.loading import DataSettings, ProblemSet, load_evaluation
from qarl.data.prompts import encode_problems, prompt_room
from qarl.errors import QarlError
from qarl.evaluate.grading import Encoded, Evaluation, grade_rollouts
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.records import Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.rewards.settings import GRADERS, RewardSettings
from qarl.run.identity import stored_settings
from qarl.sample.generate import stream
from qarl.sample.policy import PolicySettings, inherited
from qarl.sample.sampling import Sampling
from qarl.sample.settings import MOST_RESPONSES, MOST_SAMPLES, SamplingSettings
from qarl.settings import user_path

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10.0


class EvalSetSettings(SamplingSettings, PolicySettings, RewardSettings, DataSettings):
    samples_per_prompt: int = Field(1, gt=0, le=MOST_SAMPLES)
    """Responses to each problem. pass@k needs at least k."""
    temperature: float = Field(0.0, ge=0, le=1e4)
    """0 is greedy. With several samples, --top-k or --top-p, it is 1 unless given."""
    max_problems: int | None = Field(None, gt=0)
    """Use only the first problems of each set."""

    @property
    def needs_sampling(self) -> bool:
        return self.samples_per_prompt > 1 or self.top_k > 0 or self.top_p < 1


def resolve(model: str, given: dict[str, Any]) -> EvalSetSettings:
    """`given` are flags. For a run folder, the rest are those of the run's own evaluation."""
    run = stored_settings(user_path(model))
    names = EvalSetSettings.model_fields.keys() - {"temperature", "samples_per_prompt", "device", "overlong_tokens"}
    if "reward" in given:
        names -= {"reward_weights"}
    if given.keys() & {"prompt_column", "answer_column"}:
        # A run's columns may be those of its training data alone. Columns that are named here must exist.
        names -= {"data", "prompt_column", "answer_column"}
    defaults = {}
    if run.get("eval_temperature") and "temperature" not in given:
        defaults = {"temperature": run["eval_temperature"], "samples_per_prompt": run.get("eval_samples", 1)}
    settings = EvalSetSettings.parse(defaults | inherited(model, names, given))

    if not settings.eval_data:
        raise QarlError("--data is required. Give files, a hub data set, or arithmetic.")
    if "reward" not in given and (own := [reward for reward in settings.reward if reward not in GRADERS]):
        raise QarlError(
            f"the run was trained with the reward {own[0]}, and code that a folder names is never run unasked. "
            "Name the rewards with --reward."
        )
    if settings.temperature == 0 and settings.needs_sampling:
        if "temperature" in given:
            raise QarlError(
                "--temperature 0 is greedy, so several samples, --top-k and --top-p would change nothing. "
                "Raise it, or leave them out."
            )
        return settings.model_copy(update={"temperature": 1.0})
    return settings


def evaluate_sets(model: str, settings: EvalSetSettings) -> dict[str, Any]:
    """The JSON of `qarl eval`. The weights are read last, once all else has passed."""
    loaded = load_evaluation(settings, settings.needs_answer)
    sets = {name: ProblemSet(name, each.problems[: settings.max_problems]) for name, each in loaded.items()}
    if max(map(len, sets.values())) * settings.samples_per_prompt > MOST_RESPONSES:
        raise QarlError(
            f"a set gets at most {MOST_RESPONSES:,} responses. Lower --samples-per-prompt or --max-problems."
        )
    with Rewarder(settings) as rewarder:
        for each in sets.values():
            rewarder.check(each.problems)
        folder = ModelFolder(model)
        config, plan = folder.config, make_plan(folder.config, settings)
        room = prompt_room(config.positions, settings.max_new_tokens)
        encoded = {name: encode_problems(each, folder.tokenizer, settings, room) for name, each in sets.items()}
        sampling = Sampling.taken_from(settings, samples=settings.samples_per_prompt)
        transformer = Transformer(
            Weights.quantize(config, plan, select_kernels(settings.device, plan.values()), folder)
        )
        results = {}
        for name, problems in encoded.items():
            groups = stream(transformer, folder, settings, [ids for _, ids in problems], sampling)
            evaluation = grade_rollouts(rewarder, problems, _sample(groups, name, problems), sampling.samples)
            results[name] = _figures(evaluation) | {"skipped": len(sets[name]) - len(problems)}
            logger.info("%s: accuracy %.1f%%", name, 100 * evaluation.summary.accuracy)
    shown = ("scheme", "samples_per_prompt", "temperature", "top_k", "top_p", "max_new_tokens", "seed")
    return {"model": model, **{name: getattr(settings, name) for name in shown}, "sets": results}


def _sample(arriving: Iterable[tuple[int, list[Rollout]]], name: str, problems: Encoded) -> list[Rollout]:
    logger.info("%s: sampling %d problems", name, len(problems))
    groups, shown = {}, time.monotonic()
    for index, group in arriving:
        groups[index] = group
        if time.monotonic() - shown >= _PROGRESS_SECONDS:
            logger.info("%s: %d/%d problems", name, len(groups), len(problems))
            shown = time.monotonic()
    return [rollout for index in sorted(groups) for rollout in groups[index]]


def _figures(evaluation: Evaluation) -> dict[str, Any]:
    summary, rollouts = evaluation.summary, evaluation.rollouts
    return {
        "problems": summary.problems,
        "accuracy": summary.accuracy,
        "interval": list(summary.interval),
        "pass_at": {str(k): value for k, value in summary.pass_at.items()},
        "length": fmean(len(rollout.token_ids) for rollout in rollouts),
        "truncated": fmean(not rollout.finished for rollout in rollouts),
        "reward": {name.removeprefix("reward/"): value for name, value in evaluation.metrics.items()},
    }
