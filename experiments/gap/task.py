"""The sum of some digits, modulo 10. A response has the running sums, then free filler words, then the answer.

With four fillers, `3 9 5` may be answered by `3 2 7 so and now so 7`. Fillers set its length, and keep entropy.
The reward's worker process loads this file, so it does not import torch.
"""

import random
import re
from collections.abc import Callable
from itertools import accumulate
from statistics import fmean
from typing import Any

DIGITS = 8
FILLER_WORDS = ("so", "the", "sum", "of", "and", "is", "now", "then")
SIZES = {"validation": 500, "test": 1000, "training": 1600, "warm-up": 8000}

Row = dict[str, Any]


def problems(part: str) -> list[Row]:
    """The answer is all the running sums. No problem is in two parts."""
    numbers = random.Random(0).sample(range(10**DIGITS), sum(SIZES.values()))
    ends = dict(zip(SIZES, accumulate(SIZES.values()), strict=True))
    rows = []
    for number in numbers[ends[part] - SIZES[part] : ends[part]]:
        digits = f"{number:0{DIGITS}d}"
        totals = [str(total % 10) for total in accumulate(map(int, digits))]
        rows.append({"prompt": " ".join(digits), "answer": " ".join(totals)})
    return rows


def demonstrations(fillers: int) -> list[Row]:
    """Right responses for the warm-up, with `fillers` random words each."""
    rng = random.Random(0)
    rows = []
    for problem in problems("warm-up"):
        words = [problem["answer"], *rng.choices(FILLER_WORDS, k=fillers), problem["answer"][-1]]
        rows.append({"prompt": problem["prompt"], "completion": " ".join(words)})
    return rows


def response_length(fillers: int) -> int:
    """The tokens of a demonstration, with its end token."""
    return DIGITS + fillers + 2


def is_well_formed(response: str, fillers: int) -> bool:
    """GRPO's mean over a response's tokens favours short ones, so three quarters of the fillers must stay."""
    return bool(re.fullmatch(rf"(\d ){{{DIGITS}}}([a-z]+ ){{{3 * fillers // 4},}}\d", response))


def is_right(response: str, answer: str, fillers: int) -> bool:
    return is_well_formed(response, fillers) and response.startswith(answer) and response[-1] == answer[-1]


def sums(completions: list[str], answer: list[str], fillers: int, log_metric: Callable[..., None]) -> list[float]:
    """The reward. It also logs the share of malformed responses, this task's own measure of error tokens."""
    log_metric("malformed", fmean(not is_well_formed(each, fillers) for each in completions))
    return [float(is_right(each, right, fillers)) for each, right in zip(completions, answer, strict=True)]
