"""The built-in task: sums and differences of two numbers from 2 to 49."""

import hashlib
from itertools import combinations, product

NUMBERS = range(2, 50)
HELD_OUT_PAIRS = 50
"""For each operator. Both orders of a pair are held out, which makes 200 problems."""


def arithmetic(held_out: bool) -> list[dict[str, str]]:
    """The rows of one split. The split is the same for every seed."""
    reserved = {
        sign: set(sorted(combinations(NUMBERS, 2), key=lambda p: _hash(sign, *p))[:HELD_OUT_PAIRS]) for sign in "+-"
    }
    cases = [
        (sign, x, y)
        for sign, x, y in product("+-", NUMBERS, NUMBERS)
        if ((min(x, y), max(x, y)) in reserved[sign]) == held_out
    ]
    # Mixed, so that the first few are a fair sample.
    cases.sort(key=lambda case: _hash("order", *case))
    return [
        {"prompt": f"What is {x} {sign} {y}?", "answer": str(x + y if sign == "+" else x - y)} for sign, x, y in cases
    ]


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
