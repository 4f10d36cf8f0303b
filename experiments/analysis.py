"""The statistics of docs/results.md."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from experiments.jobs import Result

# Student's t for a 95% interval, by the number of seeds.
_T_QUANTILES = {3: 4.303, 5: 2.776}


def curve_mean(runs: Sequence[Result], curve: str) -> float:
    """Over all these runs, without the steps that did not measure it."""
    return fmean(value for run in runs for value in run[curve] if value is not None)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """The mean over seeds, and half of its 95% interval."""
    return fmean(values), _T_QUANTILES[len(values)] * stdev(values) / math.sqrt(len(values))


def start_of_collapse(rewards: Sequence[float], fall: float = 0.1) -> int | None:
    """The point from which the reward stays `fall` below its best so far, if it ends under half of that best."""
    for point in range(1, len(rewards)):
        best = max(rewards[:point])
        if max(rewards[point:]) <= best - fall and rewards[-1] < best / 2:
            return point
    return None


def paired_gain(before: str, after: str) -> tuple[float, float]:
    """The change in accuracy, and half of its 95% interval over problems. Each text has a 0 or 1 for each problem."""
    changes = [int(new) - int(old) for old, new in zip(before, after, strict=True)]
    return fmean(changes), NormalDist().inv_cdf(0.975) * stdev(changes) / math.sqrt(len(changes))


def rate_text(rate: float) -> str:
    return f"{rate:.0e}".replace("e-0", "e-")
