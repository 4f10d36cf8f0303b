"""Training and scoring the small model, through qarl's public API."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import qarl
from experiments.gap import task
from experiments.gap.model import warm_model
from experiments.gap.protocol import ARMS, QUANTIZATIONS, STUDIES, Run, Setting
from experiments.jobs import Job, Result
from experiments.measure import rounded

BLOCK = 5
"""A curve has the mean of each this many steps."""
CURVES = {
    "reward": "reward/mean",
    "malformed": "reward/sums/malformed",
    "repetition": "errors/repetition",
    "garbled": "errors/garbled",
    "kl": "mismatch/kl",
    "dropped": "band/dropped_later",
}
SPARE_TOKENS = 8


def plan() -> Iterator[Job]:
    for study in STUDIES.values():
        yield study.setting.start_name, partial(_start, study.setting)
        for run in study.all_runs():
            yield run.name, partial(trained, run)


def trained(run: Run) -> Result:
    """The run's curves, and its accuracies after the last step. `test_bf16` is of its weights before quantizing."""
    setting = run.setting
    with tempfile.TemporaryDirectory() as folder:
        finished = qarl.train(
            model=warm_model(setting.fillers, setting.warm_up_seed),
            data=task.problems("training"),
            reward=f"{task.__file__}:sums",
            reward_kwargs={"fillers": setting.fillers},
            max_new_tokens=task.response_length(setting.fillers) + SPARE_TOKENS,
            advantage=setting.advantage,
            steps=setting.steps,
            updates_per_step=setting.updates_per_step,
            lr=run.lr,
            warmup_steps=10,
            seed=run.seed,
            micro_batch_tokens=8192,
            save_every=0,
            out=Path(folder) / "run",
            **QUANTIZATIONS[run.quantization],
            **ARMS[run.arm],
        )
        score = partial(accuracy, finished.path, setting.fillers)
        outcome = {"test": score(run.quantization, "test")}
        if run.seed == 0:
            outcome["validation"] = score(run.quantization, "validation")
        if run.arm == "uncorrected":
            outcome["test_bf16"] = score("bf16", "test")
        steps = [row for row in finished.metrics if row["step"]]

    outcome["largest_mismatch"] = rounded(max(row["mismatch/max_abs"] or 0.0 for row in steps))
    for name, metric in CURVES.items():
        outcome[name] = block_means([row[metric] for row in steps])
    return outcome


def accuracy(model: Path, fillers: int, quantization: str, part: str) -> float:
    """At temperature 1, as in training."""
    problems = task.problems(part)
    policy = qarl.load(model, **QUANTIZATIONS[quantization])
    prompts = [problem["prompt"] for problem in problems]
    rollouts = policy.generate(prompts, samples=1, max_new_tokens=task.response_length(fillers) + SPARE_TOKENS)
    pairs = zip(rollouts, problems, strict=True)
    return fmean(task.is_right(rollout.text, problem["answer"], fillers) for rollout, problem in pairs)


def block_means(values: list[float | None]) -> list[float | None]:
    """A step that learns from nothing does not measure the mismatch, so a value may be missing."""
    means = []
    for start in range(0, len(values), BLOCK):
        measured = [value for value in values[start : start + BLOCK] if value is not None]
        means.append(rounded(fmean(measured)) if measured else None)
    return means


def _start(setting: Setting) -> Result:
    return {"test": accuracy(warm_model(setting.fillers, setting.warm_up_seed), setting.fillers, "bf16", "test")}
