"""The environment, the tool and the reward of the bundled recipes. Their problems are in `qarl.data.tasks`."""

import operator
import re
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_EXPRESSION = re.compile(r"\s*(-?\d{1,30})\s*([-+*/])\s*(-?\d{1,30})\s*")


class TreasureHunt:
    """Each place on a trail holds a clue to the next. A reply that does not name that place alone ends the hunt."""

    def reset(self, extra_info: dict[str, list[str]], **_: Any) -> None:
        self.trail = extra_info["trail"]
        self.decoys = extra_info["decoys"]
        self.clues = extra_info["clues"]
        self.found = 0

    def step(self, text: str) -> dict[str, Any]:
        words = re.findall(r"[a-z]+", text.lower())
        if self.trail[self.found] not in words or self.decoys[self.found] in words:
            return {"observations": [], "reward": 0.0, "done": True}
        self.found += 1
        reward = 1 / len(self.trail)
        if self.found == len(self.trail):
            return {"observations": [], "reward": reward, "done": True}
        return {"observations": [{"role": "user", "content": self.clues[self.found]}], "reward": reward, "done": False}


def calculator(expression: str) -> float:
    """Calculates.

    Args:
        expression: Such as 2 * 3
    """
    # Never `eval`: a model wrote this text.
    match = _EXPRESSION.fullmatch(expression)
    if not match:
        raise ValueError("Give two whole numbers and one of + - * / between them.")
    left, sign, right = match.groups()
    return _OPERATIONS[sign](int(left), int(right))


def states_answer(solution_str: str, ground_truth: str) -> dict[str, float]:
    """Whether the answer is the largest number in the last turn. Unlike the math grader, it ignores their order."""
    numbers = re.findall(r"\d{1,30}", solution_str.replace(",", ""))
    is_right = max(map(int, numbers), default=None) == int(ground_truth)
    return {"score": float(is_right), "acc": float(is_right)}
