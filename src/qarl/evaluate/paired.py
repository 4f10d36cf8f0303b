"""The difference between two evaluations on the same problems, with its interval.

Pairing removes the variance between easy and hard problems, which two separate intervals both include.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from qarl.evaluate.accuracy import Z_95
from qarl.records import Problem, Prompt
from qarl.run.identity import digest

Scores = dict[str, list[float]]
"""The scores of each problem's responses, by `problem_key`."""


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float]
    """The 95% interval."""
    problems: int


def problem_key(prompt: Prompt, answer: str | None, row_hash: str | None = None) -> str:
    """Equal for the rows of a set that repeats a problem."""
    return json.dumps([prompt, answer, row_hash], sort_keys=True)


def row_hash(problem: Problem) -> str:
    """Tells episodes' problems apart: games with one prompt may differ in the columns that the environment reads."""
    return digest([json.dumps(problem.columns, sort_keys=True).encode()])[:12]


def by_problem(keys: Iterable[str], scores: Iterable[float | None]) -> Scores:
    """Group responses' scores. A response with no score is left out."""
    grouped: Scores = {}
    for key, score in zip(keys, scores, strict=True):
        if score is not None and math.isfinite(score):
            grouped.setdefault(key, []).append(float(score))
    return grouped


def paired_difference(before: Scores, after: Scores) -> Difference | None:
    """`after` less `before`, over the problems that both have. None if there are none."""
    shared = [key for key in after if key in before]
    if not shared:
        return None
    differences = [fmean(after[key]) - fmean(before[key]) for key in shared]
    weights: list[float] = [len(after[key]) for key in shared]
    mean = fmean(differences, weights)

    # Agresti and Min's adjustment: add an imagined tie, and the largest gain and loss at half a problem each.
    # Without them, a few problems that all agree would give an interval of no width.
    scores = [score for key in shared for score in before[key] + after[key]]
    largest = max(scores) - min(scores) or 1.0
    one_problem = fmean(weights)
    adjusted = [*differences, 0.0, largest, -largest]
    adjusted_weights = [*weights, one_problem, one_problem / 2, one_problem / 2]
    center = fmean(adjusted, adjusted_weights)
    variance = fmean([(each - center) * (each - center) for each in adjusted], adjusted_weights)

    # Kish's effective count, which is the plain count when all problems have equally many responses.
    count = sum(adjusted_weights) / fmean(weights, weights)
    half = Z_95 * math.sqrt(variance / count)
    return Difference(mean, (min(center - half, mean), max(center + half, mean)), len(shared))
