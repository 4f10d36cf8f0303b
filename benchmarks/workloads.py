"""The benchmarks' workloads, as plain data. Only the standard library is imported, so every peer can load them."""

import itertools
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 8
SAMPLES = 8
PROMPT_TOKENS = 64
NEW_TOKENS = 128
TEMPERATURE = 1.0
LEARNING_RATE = 1e-6
SEED = 0
ORDINARY_TOKENS = range(1000, 49000)
"""Ids that are not special tokens in SmolLM2's vocabulary or in Granite's."""


@dataclass(frozen=True)
class RolloutWorkload:
    """Sample exactly `new_tokens` tokens with their log-probs, `samples` times for each prompt."""

    prompts: list[list[int]]
    samples: int
    new_tokens: int

    @property
    def generated_tokens(self) -> int:
        return len(self.prompts) * self.samples * self.new_tokens


def rollout(batch: int = PROMPTS * SAMPLES, new_tokens: int = NEW_TOKENS, group: int | None = None) -> RolloutWorkload:
    """`batch` responses: by default in groups of 8 from a batch of 64 up, and each with its own prompt below that."""
    samples = group or (SAMPLES if batch >= PROMPTS * SAMPLES else 1)
    if batch < 1 or batch % samples:
        raise SystemExit(f"error: a batch must be from 1 to {PROMPTS * SAMPLES}, or a multiple of {SAMPLES}.")
    generator = random.Random(SEED)
    prompts = [generator.choices(ORDINARY_TOKENS, k=PROMPT_TOKENS) for _ in range(batch // samples)]
    return RolloutWorkload(prompts, samples, new_tokens)


def step_problems(count: int = PROMPTS) -> list[dict[str, Any]]:
    """The first GSM8K training problems, each with a `prompt` of one user message and an `answer`."""
    path = Path(os.environ.get("QARL_DATA", "")) / "gsm8k" / "train.jsonl"
    if not path.is_file():
        raise SystemExit(f"error: there is no {path}. Set QARL_DATA to the folder that holds gsm8k/train.jsonl.")
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, count)]
    return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]


def parity_reward(completions: list[Any], **_: Any) -> list[float]:
    """The parity of each response's length in characters: a coin toss, so that almost no group can be skipped."""
    return [float(len(text if isinstance(text, str) else text[-1]["content"]) % 2) for text in completions]
