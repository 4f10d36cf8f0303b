"""Training and scoring, reduced to what is small enough to commit."""

import json
import shutil
import time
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
    """Train, or go on with a run that was stopped. Gives each metric as a list by step, and leaves only the model.

    `time/cpu` is this process's CPU time, which other jobs on the machine change far less than `time/step`. Step 1's
    includes loading the model.
    """
    out, clock = WORK / name, time.process_time()
    if model_of(name).exists():
        discard(name)

    def note_cpu_time(metrics: Row) -> None:
        nonlocal clock
        before, clock = clock, time.process_time()
        with (out / "cpu.jsonl").open("a") as file:
            print(json.dumps([metrics["step"], clock - before]), file=file)

    run = qarl.train(recipe, out=out, callback=note_cpu_time, save_every=0, **settings)
    shutil.rmtree(out / "checkpoints")
    cpu = dict(map(json.loads, (out / "cpu.jsonl").read_text().splitlines()))
    steps = [row for row in run.metrics if row["step"]]
    curves = {key: [rounded(row[key]) for row in steps] for key in KEPT}
    evaluated = sorted({key for row in run.metrics for key in row if key.endswith("/accuracy")})
    scores = {key: [[row["step"], row[key]] for row in run.metrics if key in row] for key in evaluated}
    return curves | {"time/cpu": [rounded(cpu[row["step"]]) for row in steps]} | scores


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
