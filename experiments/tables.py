"""The studies' tables, from the committed results. In docs/results.md, one follows a comment `<!-- table: NAME -->`."""

import re
from collections.abc import Sequence
from itertools import compress
from statistics import fmean, stdev

from experiments import band, comparison, low_bit, word_problems
from experiments.analysis import curve_mean, paired_gain, rate_text
from experiments.gap import report
from experiments.jobs import MISSING, ROOT, Result, Rows, result

PAGE = ROOT / "docs" / "results.md"
ARMS = {
    "bf16-grpo": "bf16, GRPO",
    "rollout-grpo": "4-bit rollouts, GRPO",
    "rollout-tis": "4-bit rollouts, GRPO with TIS",
    "aligned-grpo": "aligned, GRPO",
    "aligned-tbpo": "aligned, TBPO (QaRL)",
}
MODELS = {
    "untrained": "untrained",
    "one-sentence": 'untrained, told "Answer in one sentence."',
    "own-prompt": "untrained, with its own system prompt",
    "trained": "trained",
}


def markdown(name: str) -> str:
    heading, *rows = TABLES[name]()
    lines = [f"| {' | '.join(row + [''] * (len(heading) - len(row)))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:], ""])


def filled(page: str) -> str:
    return re.sub(r"(<!-- table: ([\w-]+) -->\n\n)(?:\|.*\n)*", lambda match: match[1] + markdown(match[2]), page)


def finals(arm: str) -> list[Result]:
    return [found for seed in comparison.SEEDS if (found := result(comparison.final_name(arm, seed)))]


def _search() -> Rows:
    yield ["arm", *(f"lr {rate_text(rate)}" for rate in comparison.RATES)]
    for arm, label in ARMS.items():
        runs = {rate: result(comparison.search_name(arm, rate)) for rate in comparison.RATES}
        cells = {rate: f"{100 * run['validation']['accuracy']:.1f}" if run else MISSING for rate, run in runs.items()}
        yield [label, *(f"**{cell}**" if rate == comparison.chosen_rate(arm) else cell for rate, cell in cells.items())]


def _test() -> Rows:
    yield ["arm", "seeds", "in bf16", "in `w4a16`", "`mismatch/kl`"]
    untrained = result("comparison/untrained")
    yield ["untrained", "", *_accuracies([untrained] if untrained else [])]
    for arm, label in ARMS.items():
        runs = finals(arm)
        mismatch = f"{curve_mean(runs, 'mismatch/kl'):.2g}" if runs else MISSING
        yield [label, str(len(runs)), *_accuracies(runs), mismatch]


def _accuracies(runs: Sequence[Result]) -> list[str]:
    return [_spread([100 * run[f"test/{scheme}"]["accuracy"] for run in runs]) for scheme in comparison.SCHEMES]


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else MISSING
    return f"{fmean(values):.1f} ± {stdev(values):.1f} ({', '.join(f'{value:.0f}' for value in values)})"


def _band_lengths() -> Rows:
    lengths = band.LENGTHS[::2]
    yield ["scheme", "lr", "figure", *(f"{length} tokens" for length in lengths)]
    for scheme, rate in band.CASES:
        case = [f"`{scheme}`", rate_text(rate)]
        if not (found := result(band.length_name(scheme, rate))):
            yield [*case, MISSING]
            continue
        ratios = [found[str(length)] for length in lengths]
        yield [*case, "`log r`, mean ± SD", *(f"{fmean(each):z.4f} ± {stdev(each):.4f}" for each in ratios)]
        for width, label in ((1, "the paper's band"), (band.WIDER, f"one {band.WIDER} times as wide")):
            yield ["", "", f"dropped by {label}", *(f"{band.dropped(each, width):.0%}" for each in ratios)]


def _band_learning() -> Rows:
    yield ["band", "seeds", "dropped in the second update", "in bf16", "in `w4a16`"]
    wider = [found for seed in comparison.SEEDS if (found := result(band.wider_name(seed)))]
    for label, runs in (("the paper's", finals("aligned-tbpo")), (f"{band.WIDER} times as wide", wider)):
        dropped = f"{curve_mean(runs, 'band/dropped_later'):.0%}" if runs else MISSING
        yield [label, str(len(runs)), dropped, *_accuracies(runs)]


def _word_problems() -> Rows:
    limit, long = word_problems.RECIPE["max_new_tokens"], word_problems.LONG
    yield ["problems", "model", "mean tokens", f"within {limit} tokens", f"within {long}", f"within {long}, lenient"]
    graders = ("short", "long", "lenient")
    for where, label in (("mawps", "MAWPS"), ("svamp", "SVAMP")):
        runs = {who: result(word_problems.control_name(who, where)) for who in MODELS}
        for who, run in runs.items():
            if run:
                shares = [_share(run[grader]) for grader in graders]
                yield [label, MODELS[who], f"{run['length']:.0f}", *shares]
            elif (who, where) in word_problems.CONTROLS:
                yield [label, MODELS[who], MISSING]
        if (before := runs["untrained"]) and (after := runs["trained"]):
            yield [label, "**gain**", "", *(_gain(before[grader], after[grader]) for grader in graders)]


def _low_bit() -> Rows:
    yield ["scheme", "band", "backward", "before", "after", "each seed", "dropped later", "largest mismatch"]
    for arm, (scheme, band_name, backward) in low_bit.ARMS.items():
        runs = [run for seed in low_bit.SEEDS if (run := result(low_bit.learning_name(arm, seed)))]
        if not runs:
            yield [f"`{scheme}`", band_name, backward, MISSING]
            continue
        before, after = ([100 * run[low_bit.ACCURACY][end][1] for run in runs] for end in (0, -1))
        dropped = [share for run in runs for share in run["band/dropped_later"] if share is not None]
        mismatch = max(gap or 0 for run in runs for gap in run["mismatch/max_abs"])
        each = ", ".join(f"{value:.1f}" for value in after)
        figures = [f"{fmean(before):.1f}", f"**{fmean(after):.1f}**", each, f"{fmean(dropped):.0%}", f"{mismatch:g}"]
        yield [f"`{scheme}`", band_name, backward, *figures]


def _auto_band() -> Rows:
    yield ["band", *(f"lr {rate_text(rate)}" for rate in low_bit.STILL_AND_MOVING)]
    for band_name in ("fixed", "auto"):
        runs = [result(low_bit.dropping_name(band_name, rate)) for rate in low_bit.STILL_AND_MOVING]
        yield [f"`{band_name}`", *(f"{fmean(run['band/dropped_later']):.0%}" if run else MISSING for run in runs)]


def _by_steps() -> Rows:
    yield ["MAWPS problems", "count", "untrained", "trained", "gain"]
    runs = [result(word_problems.control_name(who, "mawps")) for who in ("untrained", "trained")]
    if not (all(runs) and (kinds := result(word_problems.KINDS))):
        return
    for kind, label in (("0", "AddSub and SingleOp: mostly one operation"), ("1", "MultiArith: two")):
        chosen = [each == kind for each in kinds["multiarith"]]
        marks = ["".join(compress(run["long"], chosen)) for run in runs]
        yield [label, str(sum(chosen)), *map(_share, marks), _gain(*marks)]


def _share(marks: str) -> str:
    return f"{100 * fmean(map(int, marks)):.1f}"


def _gain(before: str, after: str) -> str:
    gain, half = paired_gain(before, after)
    return f"**{100 * gain:+.1f}** ± {100 * half:.1f}"


TABLES = {
    "gap-headline": report.headline,
    "gap-settings": report.settings,
    "gap-updates": report.several_updates,
    "gap-warnings": report.warnings,
    "gap-real": report.real,
    "gap-search": report.search,
    "search": _search,
    "test": _test,
    "band-lengths": _band_lengths,
    "band-learning": _band_learning,
    "low-bit": _low_bit,
    "auto-band": _auto_band,
    "word-problems": _word_problems,
    "by-steps": _by_steps,
}
