"""TBPO's band: how much it drops at each response length, and what that does to learning.

Length: a run takes one more update, of the size that training makes. Long responses of the model before it are scored
by the model after it. The mean log-ratio of a response's first n tokens is then the `log r` that a step's second
update would see on a response of n tokens. If its spread in w4a16 goes on narrowing with the square root of n, the
paper's band fits responses of several thousand tokens. That has not been measured.

Learning: the comparison's TBPO arm again, with a wider band.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import qarl
from experiments import comparison
from experiments.jobs import WORK, Job, Result
from experiments.measure import discard, model_of, rounded

PAPER = {"eps_high": 4e-4, "delta_low": 3e-4, "delta_high": 7e-4}
WIDER = 200
CASES = [("w8a8", 2e-5), ("w8a8", 1e-6), ("w4a16", 2e-5), ("w4a16", 1e-6)]
LENGTHS = (8, 16, 32, 64, 128, 256, 512)
EARLIER_STEPS = 3
QUESTIONS = [
    "Explain step by step how to multiply 347 by 86, and check the result.",
    "A train goes 60 miles in 45 minutes. Explain in detail how far it goes in a day.",
    "Explain why there are infinitely many primes.",
    "Solve 3x + 7 = 2x - 5, and then make up and solve five more equations like it.",
]
SAMPLES = 6


def plan() -> Iterator[Job]:
    for scheme, rate in CASES:
        yield length_name(scheme, rate), partial(_ratios, scheme, rate)
    if chosen := comparison.chosen_rate("aligned-tbpo"):
        for seed in comparison.SEEDS:
            yield wider_name(seed), partial(_wider, chosen, seed)


def length_name(scheme: str, rate: float) -> str:
    return f"band/{scheme}-lr{rate:g}"


def wider_name(seed: int) -> str:
    return f"band/wider-seed{seed}"


def dropped(log_ratios: Sequence[float], width: float) -> float:
    """The share outside the paper's band times `width`, if each ratio is as likely to have either sign of advantage."""
    high, low, negative_high = (width * bound for bound in PAPER.values())
    moves = [math.expm1(each) for each in log_ratios]
    return fmean([move > high for move in moves] + [not -low <= move <= negative_high for move in moves])


def _ratios(scheme: str, rate: float) -> Result:
    name = length_name(scheme, rate)
    quantization = comparison.SCHEMES.get(scheme, {"scheme": scheme}) | comparison.PLAIN_POLICY
    discard(name)
    settings = {"lr": rate, "updates_per_step": 1, "eval_data": None, "save_every": 0, "out": WORK / name}
    train = partial(qarl.train, "quickstart", **quantization | comparison.PLAIN, **comparison.PROMPT, **settings)
    train(steps=EARLIER_STEPS)
    rollouts = qarl.load(model_of(name), **quantization).generate(QUESTIONS, SAMPLES, max(LENGTHS), ignore_eos=True)
    # A step whose rewards are all equal makes no update.
    train(steps=100, callback=lambda metrics: metrics["updates/applied"] > 0)
    updated = qarl.load(model_of(name), **quantization)
    moves = [updated.logprobs(each.prompt_ids, each.token_ids).double() - each.logprobs for each in rollouts]
    discard(name)
    return {str(length): [rounded(move[:length].mean().item()) for move in moves] for length in LENGTHS}


def _wider(rate: float, seed: int) -> Result:
    name, band = wider_name(seed), {f"tbpo_{key}": WIDER * bound for key, bound in PAPER.items()}
    curves = comparison.trained(name, **comparison.ARMS["aligned-tbpo"], **band, lr=rate, seed=seed)
    outcome = curves | {"lr": rate} | comparison.tested(model_of(name))
    discard(name)
    return outcome
