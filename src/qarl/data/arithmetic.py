"""The built-in task: sums and differences of two numbers from 2 to 49."""

import hashlib
from itertools import combinations, product

NUMBERS = range(2, 50)
HELD_OUT_PAIRS = 50
"""For each operator. Both orders of a pair are held out, which makes 200 problems."""


def arithmetic(held_out: bool) -> list[dict[str, str]]:
    """The rows of one split. The split is the same for every seed."""
    cases = []
    for sign in "+-":
        reserved = _held_out_pairs(sign)
        for x, y in product(NUMBERS, NUMBERS):
            is_reserved = (min(x, y), max(x, y)) in reserved
            if is_reserved == held_out:
                cases.append((sign, x, y))
    # Shuffled, so that the first few are a fair sample.
    cases.sort(key=lambda case: _hash("order", *case))
    return [_row(*case) for case in cases]


def _held_out_pairs(sign: str) -> set[tuple[int, int]]:
    shuffled = sorted(combinations(NUMBERS, 2), key=lambda pair: _hash(sign, *pair))
    return set(shuffled[:HELD_OUT_PAIRS])


def _row(sign: str, x: int, y: int) -> dict[str, str]:
    answer = x + y if sign == "+" else x - y
    return {"prompt": f"What is {x} {sign} {y}?", "answer": str(answer)}


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
