"""The setting with the largest gap, on SmolLM2-135M: raw rewards, long responses and uncalibrated `w4a16`.

As with the small model, a supervised warm-up teaches the form of a response. Each arm has one run, at one rate that was
not searched.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

import qarl
from experiments.comparison import MODEL
from experiments.gap import real_task
from experiments.gap.protocol import ARMS, HEADLINE, QUANTIZATIONS
from experiments.gap.runs import block_means
from experiments.jobs import WORK, Job, Result
from experiments.measure import Row

STEPS = 240
"""An hour of one AVX2 core."""
PROMPT = {"system_prompt": "Be helpful."}
REAL_ARMS = ("uncorrected", "aligned", "bf16")
CURVES = {
    "reward": "reward/mean",
    "repetition": "errors/repetition",
    "garbled": "errors/garbled",
    "kl": "mismatch/kl",
    "entropy": "entropy",
}


def plan() -> Iterator[Job]:
    for arm in REAL_ARMS:
        yield name_of(arm), partial(_trained, arm)


def name_of(arm: str) -> str:
    return f"gap/smollm2/{arm}"


def _trained(arm: str) -> Result:
    run = qarl.train(
        model=_warm_model(),
        data=real_task.problems(),
        reward=f"{real_task.__file__}:long_and_right",
        max_new_tokens=40,
        advantage=HEADLINE.setting.advantage,
        steps=STEPS,
        prompts_per_step=4,
        lr=1e-5,
        out=WORK / name_of(arm),
        **PROMPT,
        **QUANTIZATIONS["bf16" if arm == "bf16" else "search"],
        **ARMS[arm],
    )
    steps = [row for row in run.metrics if row["step"]]
    return {name: block_means([row[metric] for row in steps]) for name, metric in CURVES.items()}


def _warm_model() -> Path:
    out = WORK / name_of("warm")
    if not (out / "model").exists():
        settings = {"objective": "sft", "scheme": "bf16", "lr": 1e-4, "steps": 14, "prompts_per_step": 8}
        qarl.train(model=MODEL, data=_demonstrations(), save_every=0, out=out, **settings, **PROMPT)
    return out / "model"


def _demonstrations() -> list[Row]:
    """The right result, and then the model's own words."""
    problems = real_task.problems()
    openings = [real_task.opening(problem["prompt"], problem["answer"]) for problem in problems]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer.encode(opening) for opening in openings]
    rollouts = qarl.load(MODEL, "bf16").generate(prompts, samples=1, max_new_tokens=24, ignore_eos=True)
    return [
        {"prompt": problem["prompt"], "completion": opening + rollout.text}
        for problem, opening, rollout in zip(problems, openings, rollouts, strict=True)
    ]
