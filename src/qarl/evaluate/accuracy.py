"""Accuracy, pass@k and a confidence interval, for problems with one sample or several each."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from qarl.errors import QarlError

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Summary:
    accuracy: float
    interval: tuple[float, float]
    """The 95% interval of the accuracy."""
    pass_at: dict[int, float]
    problems: int
    """Distinct ones: a problem that a set repeats counts once."""


def summarize(correct: Sequence[Sequence[bool | float]], keys: Sequence[Hashable] | None = None) -> Summary:
    """Summarize each row's samples. A number counts as correct when it is 1 or more, so NaN is wrong.

    Rows with equal `keys` are one problem that the set repeats.
    """
    totals = [len(samples) for samples in correct]
    rights = [sum(bool(value >= 1) for value in samples) for samples in correct]
    fewest = min(totals, default=0)
    if not fewest:
        raise QarlError("there is nothing to score: give at least one problem, and a sample for each.")

    shares = [right / total for right, total in zip(rights, totals, strict=True)]
    by_problem: dict[Hashable, list[float]] = {}
    for key, share in zip(keys or range(len(shares)), shares, strict=True):
        by_problem.setdefault(key, []).append(share)

    powers_of_two = {2**power for power in range(fewest.bit_length())}
    pass_at = {}
    for k in sorted(powers_of_two | {fewest}):
        pass_at[k] = fmean(pass_at_k(total, right, k) for total, right in zip(totals, rights, strict=True))
    accuracy = fmean(shares)
    interval = _interval(accuracy, list(by_problem.values()), sum(totals))
    return Summary(accuracy, interval, pass_at, problems=len(by_problem))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - right, k)) / draws


def _interval(mean: float, problems: list[list[float]], samples: int) -> tuple[float, float]:
    """Wilson's interval at the effective sample size. `problems` holds the shares of each problem's rows.

    Samples of one problem are alike, so they are worth fewer independent trials: as many as would give the variance
    seen between problems. That lies between the number of problems and the number of samples.
    """
    squared_rows = [len(rows) ** 2 for rows in problems]
    # Kish's effective count, which is the plain count when all problems are repeated equally often.
    count = sum(map(len, problems)) ** 2 / sum(squared_rows)
    between = fmean([(fmean(rows) - mean) ** 2 for rows in problems], squared_rows)
    binomial = mean * (1 - mean)
    # One imagined problem with the largest variance keeps a few alike problems from giving false confidence.
    variance = (count * between + binomial) / (count + 1)
    size = min(count * binomial / variance, samples) if variance else count

    z_squared = Z_95 * Z_95
    center = (mean + z_squared / (2 * size)) / (1 + z_squared / size)
    half = Z_95 * math.sqrt(binomial / size + z_squared / (4 * size * size)) / (1 + z_squared / size)
    low = min(max(center - half, 0.0), mean)
    high = max(min(center + half, 1.0), mean)
    return low, high
