"""What the page shows of a run. Its size is bounded, however long the run and its responses are."""

import tomllib
from pathlib import Path
from typing import Any

from qarl.errors import QarlError
from qarl.run.identity import CONFIG
from qarl.run.logs import Logs
from qarl.run.report.curves import describe_curves
from qarl.run.report.evaluations import describe_evaluations
from qarl.run.report.responses import describe_responses

_BUILT_IN_GRADERS = ("math", "choice")


def describe_run(folder: Path) -> dict[str, Any]:
    logs = Logs(folder)
    if not logs.metrics_file.is_file():
        raise QarlError(f"{folder} is not a run: it has no metrics.jsonl. Name the --out folder of `qarl train`.")
    try:
        settings = _read_settings(folder / CONFIG)
        metrics = list(logs.metrics())
        samples = describe_responses(folder, _reward_is_verdict(settings))
    except OSError as error:
        raise QarlError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.") from error

    evaluations = describe_evaluations(metrics, _has_grader(settings))
    curves = describe_curves(metrics)
    for evaluation in evaluations:
        if not evaluation["graded"]:
            # Such a reward has no notion of correct, so what was logged as accuracy means nothing.
            for key in ("accuracy", "accuracy_low", "accuracy_high"):
                curves.pop(f"eval/{evaluation['name']}/{key}", None)
    return {
        "settings": settings,
        "step": max((row["step"] for row in metrics), default=0),
        "has_model": (folder / "model").is_dir(),
        "metrics": curves,
        "evaluations": evaluations,
        "samples": samples,
    }


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise QarlError(f"{path} is not valid TOML ({error}). Mend or remove it.") from None


# Runs of qarl 0.1.0 do not log whether a response is correct. These two tell what they can from the settings.


def _has_grader(settings: dict[str, Any]) -> bool:
    return any(reward in _BUILT_IN_GRADERS for reward in _rewards(settings))


def _reward_is_verdict(settings: dict[str, Any]) -> bool:
    """Whether the reward is 1 for every right response and 0 for every wrong one."""
    one_grader = _has_grader(settings) and len(_rewards(settings)) == 1
    weighted = settings.get("reward_weights", []) not in ([], [1])
    penalized = settings.get("overlong_tokens") or settings.get("truncated") == "zero"
    return one_grader and not weighted and not penalized


def _rewards(settings: dict[str, Any]) -> list[Any]:
    rewards = settings.get("reward", "math")
    return rewards if isinstance(rewards, list) else [rewards]
