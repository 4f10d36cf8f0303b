"""Whether a calibrated low-bit policy learns as well as bf16, and which band and backward learn better.

Learning: the quickstart, in each arm. Dropping: a few steps of four updates with a coin toss as the reward, so that
every response is trained, at a rate that barely moves the policy and at one that moves it far.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from experiments.band import PAPER
from experiments.jobs import Job, Result
from experiments.measure import discard, train

SEEDS = (0, 1, 2)
ACCURACY = "eval/arithmetic/accuracy"
STILL_AND_MOVING = (1e-7, 3e-4)
ARMS = {
    "bf16": ("bf16", "the recipe's", "float"),
    "w8a8": ("w8a8", "the recipe's", "float"),
    "w4a16": ("w4a16", "the recipe's", "float"),
    "w8a8-auto": ("w8a8", "auto", "auto"),
    "w8a8-fixed": ("w8a8", "fixed", "auto"),
    "w8a8-backward": ("w8a8", "the recipe's", "auto"),
    "w8a8-fixed-float": ("w8a8", "fixed", "float"),
}
"""Each arm's scheme, band and backward."""


def plan() -> Iterator[Job]:
    for band in ("auto", "fixed"):
        for rate in STILL_AND_MOVING:
            yield dropping_name(band, rate), partial(_dropping, band, rate)
    for arm in ARMS:
        for seed in SEEDS:
            yield learning_name(arm, seed), partial(_learning, arm, seed)


def learning_name(arm: str, seed: int) -> str:
    return f"low-bit/{arm}-seed{seed}"


def dropping_name(band: str, rate: float) -> str:
    return f"low-bit/dropped-{band}-lr{rate:g}"


def _learning(arm: str, seed: int) -> Result:
    scheme, band, backward = ARMS[arm]
    return _quickstart(learning_name(arm, seed), band, scheme=scheme, backward=backward, seed=seed)


def _dropping(band: str, rate: float) -> Result:
    def coin_toss(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(ids) % 2) for ids in completion_ids]

    settings = {"lr": rate, "steps": 2, "updates_per_step": 4, "reward": coin_toss, "eval_data": None}
    return _quickstart(dropping_name(band, rate), band, backward="float", **settings)


def _quickstart(name: str, band: str, **settings: Any) -> Result:
    if band in ("auto", "fixed"):
        settings["tbpo_band"] = band
        settings |= {f"tbpo_{side}": bound for side, bound in PAPER.items()}
    curves = train(name, "quickstart", calibration="auto", kv_cache="bf16", **settings)
    discard(name)
    return curves
