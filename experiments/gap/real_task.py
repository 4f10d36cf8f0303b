"""The small task's shape, for a real model: a sum, and then free text that makes the response long."""

import re
from itertools import product

FEWEST_TOKENS = 30


def problems() -> list[dict[str, str]]:
    """Sums of two digits. Plain 4-bit rounding leaves this model almost none of the larger ones right."""
    return [{"prompt": f"What is {x} + {y}?", "answer": str(x + y)} for x, y in product(range(1, 10), repeat=2)]


def opening(prompt: str, answer: str) -> str:
    """How the warm-up's responses begin."""
    [expression] = re.findall(r"\d \+ \d", prompt)
    return f"{expression} = {answer}. This is because"


def long_and_right(completions: list[str], completion_ids: list[list[int]], answer: list[str]) -> list[float]:
    """A response's first result must be the answer. Without a least length, responses would become short."""
    rewards = []
    for text, ids, right in zip(completions, completion_ids, answer, strict=True):
        stated = re.search(r"= (-?\d+)", text)
        is_right = stated is not None and stated[1] == right
        rewards.append(float(is_right and len(ids) >= FEWEST_TOKENS))
    return rewards
