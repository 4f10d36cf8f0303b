"""A reward with verl's signature: one call for each response.

qarl train quickstart --out runs/verl-reward --reward examples/verl_reward.py:compute_score
"""

import re
from typing import Any


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> dict[str, float]:
    """1 if the last integer is right, and 0.1 for any other. `exact` is logged beside the score."""
    numbers = re.findall(r"-?\d+", solution_str)
    exact = bool(numbers) and numbers[-1] == ground_truth
    return {"score": 1.0 if exact else 0.1 if numbers else 0.0, "exact": exact}
