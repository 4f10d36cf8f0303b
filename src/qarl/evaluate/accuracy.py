"""Accuracy, pass@k and a confidence interval, for problems with one sample or several each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance

from qarl.errors import QarlError


@dataclass(frozen=True)
class Summary:
    accuracy: float
    interval: tuple[float, float]
    """The 95% interval of the accuracy."""
    pass_at: dict[int, float]
    problems: int


def summarize(correct: Sequence[Sequence[bool | float]]) -> Summary:
    """Summarize each problem's samples. A number counts as correct when it is 1 or more, so NaN is wrong."""
    counts = [(len(samples), sum(bool(value >= 1) for value in samples)) for samples in correct]
    fewest = min((n for n, _ in counts), default=0)
    if not fewest:
        raise QarlError("there is nothing to score: give at least one problem, and a sample for each.")
    shares = [right / n for n, right in counts]
    sizes = sorted({2**power for power in range(fewest.bit_length())} | {fewest})
    return Summary(
        accuracy=fmean(shares),
        interval=_interval(shares, sum(n for n, _ in counts)),
        pass_at={k: fmean(pass_at_k(n, right, k) for n, right in counts) for k in sizes},
        problems=len(counts),
    )


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - right, k)) / draws


def _interval(shares: list[float], samples: int) -> tuple[float, float]:
    """Wilson's interval at the effective sample size.

    Samples of one problem are alike, so they are worth fewer independent trials: as many as would give the variance
    seen between problems. That lies between the number of problems and the number of samples.
    """
    mean, problems = fmean(shares), len(shares)
    binomial = mean * (1 - mean)
    # One imagined problem with the largest variance keeps a few alike problems from giving false confidence.
    variance = (problems * pvariance(shares) + binomial) / (problems + 1)
    size = min(problems * binomial / variance, samples) if variance else problems
    z = NormalDist().inv_cdf(0.975)
    centre = (mean + z * z / (2 * size)) / (1 + z * z / size)
    half = z * math.sqrt(binomial / size + z * z / (4 * size * size)) / (1 + z * z / size)
    return min(max(centre - half, 0.0), mean), max(min(centre + half, 1.0), mean)
