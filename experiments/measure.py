"""Training and scoring, reduced to what is small enough to commit."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import qarl
from experiments.jobs import WORK, Result
from qarl.data.loading import load_evaluation
from qarl.data.settings import DataSettings

Row = dict[str, Any]

KEPT = [
    *("reward/mean", "response/length", "response/truncated", "entropy", "errors/repetition", "errors/garbled"),
    *("mismatch/kl", "mismatch/max_abs", "band/dropped_later", "tokens/generated", "tokens/trained", "time/step"),
]


def problems(source: str | Path, data: Sequence[Path] = ()) -> list[Row]:
    """The problems that `--eval-data SOURCE` names, in a run with this `--data`."""
    [found] = load_evaluation(DataSettings(data=list(data), eval_data=[source])).values()
    return [{"prompt": problem.prompt, "answer": problem.answer} for problem in found]


def model_of(name: str) -> Path:
    return WORK / name / "model"


def discard(name: str) -> None:
    shutil.rmtree(WORK / name, ignore_errors=True)


def train(name: str, recipe: str | None = None, **settings: Any) -> Result:
    """Train, or go on with a run that was stopped. Gives each metric as a list by step, and leaves only the model."""
    out = WORK / name
    if model_of(name).exists():
        discard(name)
    run = qarl.train(recipe, out=out, save_every=0, **settings)
    shutil.rmtree(out / "checkpoints")
    steps = [row for row in run.metrics if row["step"]]
    curves = {key: [rounded(row[key]) for row in steps] for key in KEPT}
    evaluated = sorted({key for row in run.metrics for key in row if key.endswith("/accuracy")})
    scores = {key: [[row["step"], row[key]] for row in run.metrics if key in row] for key in evaluated}
    return curves | scores


def score(policy: Any, rows: list[Row], samples: int, max_new_tokens: int) -> Result:
    """Accuracy at temperature 1. `right` has a digit for each problem: how many of its responses are."""
    rollouts = policy.generate([row["prompt"] for row in rows], samples, max_new_tokens)
    right = [qarl.grade(each.text, rows[index // samples]["answer"]) for index, each in enumerate(rollouts)]
    return {
        "accuracy": rounded(fmean(right)),
        "length": rounded(fmean(len(each.token_ids) for each in rollouts)),
        "right": "".join(str(sum(right[start : start + samples])) for start in range(0, len(right), samples)),
    }


def rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if isinstance(value, float) else value
