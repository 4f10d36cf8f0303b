"""The paper's five arms, on two-digit arithmetic. This file is the protocol.

Each arm trains with seed 0 at each rate. The rate with the best validation accuracy, in the arm's own sampler, is
trained with the other seeds too. Only runs at that rate are scored on the test problems, after their last step.
Seed 0 also chose the rate, which flatters it a little in every arm.
"""

import hashlib
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import qarl
from experiments.jobs import Job, Result, result
from experiments.measure import Row, discard, model_of, problems, score, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = {"system_prompt": "Be brief."}
# The comparison is of the paper's methods, which round to nearest and keep a bf16 cache.
PLAIN_POLICY = {"calibration": "none", "kv_cache": "bf16"}
PLAIN = PLAIN_POLICY | {"tbpo_band": "fixed", "backward": "float"}
MAX_NEW_TOKENS = 16
SHARED = {"steps": 20, "prompts_per_step": 8, "samples_per_prompt": 8, "updates_per_step": 2}
SCHEMES: dict[str, dict[str, Any]] = {"bf16": {"scheme": "bf16"}, "w4a16": {"scheme": "w4a16", "group_size": 32}}
ARMS: dict[str, dict[str, Any]] = {
    "bf16-grpo": SCHEMES["bf16"] | {"objective": "grpo"},
    "rollout-grpo": SCHEMES["w4a16"] | {"learner": "bf16", "objective": "grpo"},
    "rollout-tis": SCHEMES["w4a16"] | {"learner": "bf16", "objective": "grpo", "correction": "tis"},
    "aligned-grpo": SCHEMES["w4a16"] | {"objective": "grpo"},
    "aligned-tbpo": SCHEMES["w4a16"] | {"objective": "tbpo"},
}
RATES = (8e-6, 2e-5, 5e-5)
SEEDS = (0, 1, 2)
VALIDATION_PAIRS = 100
TEST_SAMPLES = 2


def plan() -> Iterator[Job]:
    yield "comparison/untrained", partial(tested, MODEL)
    for rate in (RATES[1], RATES[2], RATES[0]):  # The likeliest first, so that a study which is cut short says most.
        for arm in ARMS:
            yield search_name(arm, rate), partial(_search, arm, rate)
    for seed in SEEDS:
        for arm in ARMS:
            if rate := chosen_rate(arm):
                yield final_name(arm, seed), partial(_final, arm, rate, seed)


def search_name(arm: str, rate: float) -> str:
    return f"comparison/{arm}-lr{rate:g}"


def final_name(arm: str, seed: int) -> str:
    return f"comparison/{arm}-seed{seed}"


def chosen_rate(arm: str) -> float | None:
    """None until the arm's search is over. A tie goes to the lower rate."""
    searched = {rate: found["validation"]["accuracy"] for rate in RATES if (found := result(search_name(arm, rate)))}
    return max(searched, key=searched.__getitem__) if len(searched) == len(RATES) else None


def split(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Training and validation problems. As in the test split, both orders of two numbers are on the same side."""

    def pair(row: Row) -> bytes:
        return hashlib.sha256(" ".join(sorted(re.findall(r"\d+|[+-]", row["prompt"]))).encode()).digest()

    reserved = set(sorted(set(map(pair, rows)))[:VALIDATION_PAIRS])
    return [row for row in rows if pair(row) not in reserved], [row for row in rows if pair(row) in reserved]


@cache
def _problems() -> dict[str, list[Row]]:
    training, validation = split(problems("arithmetic:train"))
    return {"training": training, "validation": validation, "test": problems("arithmetic:test")}


def trained(name: str, **settings: Any) -> Result:
    shared = {"model": MODEL, "max_new_tokens": MAX_NEW_TOKENS, **PROMPT, **PLAIN, **SHARED}
    return train(name, data=_problems()["training"], **shared | settings)


def scored(model: Any, scheme: str, part: str, samples: int) -> Result:
    policy = qarl.load(model, **SCHEMES[scheme], **PLAIN_POLICY, **PROMPT)
    return score(policy, _problems()[part], samples, MAX_NEW_TOKENS)


def tested(model: Any) -> Result:
    return {f"test/{scheme}": scored(model, scheme, "test", TEST_SAMPLES) for scheme in SCHEMES}


def _search(arm: str, rate: float) -> Result:
    name = search_name(arm, rate)
    curves = trained(name, **ARMS[arm], lr=rate, seed=SEEDS[0])
    return curves | {"validation": scored(model_of(name), ARMS[arm]["scheme"], "validation", samples=1)}


def _final(arm: str, rate: float, seed: int) -> Result:
    name = search_name(arm, rate) if seed == SEEDS[0] else final_name(arm, seed)
    # The search's own model serves for its seed, while it is still there.
    curves = result(name) if model_of(name).exists() else None
    outcome = (curves or trained(name, **ARMS[arm], lr=rate, seed=seed)) | {"lr": rate} | tested(model_of(name))
    for done in [search_name(arm, each) for each in RATES] if seed == SEEDS[0] else [name]:
        discard(done)
    return outcome
