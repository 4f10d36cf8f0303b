"""The comparison's tables. Accuracies are in percent, and `±` is half of a 95% interval over seeds."""

from collections.abc import Sequence
from statistics import fmean

from experiments.analysis import curve_mean, mean_and_margin, rate_text, start_of_collapse
from experiments.gap import real_model
from experiments.gap.protocol import HEADLINE, RATES, SEVERAL_UPDATES, STUDIES, Study
from experiments.gap.runs import BLOCK
from experiments.jobs import MISSING, Result, Rows, result

LABELS = {
    "bf16": "bf16",
    "uncorrected": "uncorrected",
    "tis": "TIS",
    "score-centering": "score centering",
    "aligned": "aligned GRPO",
    "tbpo": "aligned TBPO",
    "wide-tbpo": "aligned TBPO, wide band",
}


def headline() -> Rows:
    yield ["arm", "lr", "accuracy", "each seed", "against aligned GRPO", "`mismatch/kl`"]
    for arm in HEADLINE.arms:
        runs = HEADLINE.results(arm)
        yield [*_arm_cells(HEADLINE, arm), f"{curve_mean(runs, 'kl'):.1g}"] if runs else [LABELS[arm], MISSING]


def several_updates() -> Rows:
    yield ["arm", "lr", "accuracy", "each seed", "against aligned GRPO", "later responses dropped"]
    for arm in SEVERAL_UPDATES.arms:
        if not (runs := SEVERAL_UPDATES.results(arm)):
            yield [LABELS[arm], MISSING]
            continue
        yield [*_arm_cells(SEVERAL_UPDATES, arm), f"{curve_mean(runs, 'dropped'):.0%}" if "tbpo" in arm else ""]


def settings() -> Rows:
    yield ["change", "before RL", "bf16", "aligned GRPO", "uncorrected, bf16's lr", "its best lr", "that less bf16"]
    for label, study in STUDIES.items():
        start = result(study.setting.start_name)
        control, uncorrected = study.results("bf16"), study.results("uncorrected")
        at_control_rate = study.results("uncorrected", rate_of="bf16")
        aligned = study.results("aligned")
        if not (start and control and uncorrected and at_control_rate and (aligned or "aligned" not in study.arms)):
            yield [label, MISSING]
            continue
        accuracies = [_accuracy(runs) if runs else "" for runs in (control, aligned, at_control_rate, uncorrected)]
        yield [label, f"{100 * start['test']:.0f}", *accuracies, _difference(uncorrected, control)]


def search() -> Rows:
    yield ["setting", "arm", *(f"lr {rate_text(rate)}" for rate in RATES)]
    for label, study in STUDIES.items():
        for arm in study.arms:
            runs = [result(run.name) for run in study.search(arm)]
            yield [label, LABELS[arm], *(f"{100 * run['validation']:.0f}" if run else MISSING for run in runs)]


def warnings() -> Rows:
    """What the runs with a mismatch logged, in any setting and at any rate. A part of a run is `BLOCK` steps or all."""
    steady, collapses = [], []
    for run in _every_mismatched_run():
        point = start_of_collapse(run["reward"])
        if point is None:
            steady.append(run)
        else:
            collapses.append((run, point))
    parts = {
        f"{len(collapses)} that collapse, before the fall": [_block(run, point - 1) for run, point in collapses],
        "the same, as it begins": [_block(run, point) for run, point in collapses],
        "the same, at the end": [_block(run, -1) for run, _ in collapses],
        f"{len(steady)} that do not, throughout": steady,
    }
    yield ["runs with a mismatch", "reward", "malformed responses", "`mismatch/kl`"]
    for label, runs in parts.items():
        yield [label, *(format(curve_mean(runs, name), form) if runs else MISSING for name, form in _SIGNS.items())]


_SIGNS = {"reward": ".0%", "malformed": ".0%", "kl": ".1g"}


def _block(run: Result, index: int) -> Result:
    return {name: [run[name][index]] for name in _SIGNS}


def real() -> Rows:
    yield ["arm", "right, first 5 steps", "last 10", "`mismatch/kl`", "with error tokens, first 5", "last 10"]
    first, last = slice(5 // BLOCK), slice(-10 // BLOCK, None)
    for arm in ("bf16", "uncorrected", "aligned"):
        if not (run := result(real_model.name_of(arm))):
            yield [LABELS[arm], MISSING]
            continue
        rewards = [f"{100 * fmean(run['reward'][part]):.0f}" for part in (first, last)]
        errors = [f"{fmean(run['repetition'][part]) + fmean(run['garbled'][part]):.1%}" for part in (first, last)]
        yield [LABELS[arm], *rewards, f"{curve_mean([run], 'kl'):.2g}", *errors]


def _every_mismatched_run() -> list[Result]:
    names = set()
    for study in STUDIES.values():
        names.update(run.name for run in study.all_runs())
    runs = [result(name) for name in sorted(names)]
    return [run for run in runs if run and run["largest_mismatch"]]


def _arm_cells(study: Study, arm: str) -> list[str]:
    runs = study.results(arm)
    each_seed = ", ".join(f"{100 * run['test']:.0f}" for run in runs)
    against = "" if arm == "aligned" else _difference(runs, study.results("aligned"))
    return [LABELS[arm], rate_text(study.best_run(arm, 0).lr), _accuracy(runs), each_seed, against]


def _accuracy(runs: Sequence[Result]) -> str:
    mean, margin = mean_and_margin([100 * run["test"] for run in runs])
    return f"{mean:.0f} ± {margin:.0f}"


def _difference(runs: Sequence[Result], others: Sequence[Result]) -> str:
    """Seed by seed, since a seed fixes the order of the problems."""
    if not others:
        return MISSING
    differences = [100 * (run["test"] - other["test"]) for run, other in zip(runs, others, strict=True)]
    mean, margin = mean_and_margin(differences)
    return f"{mean:+z.0f} ± {margin:.0f}"
