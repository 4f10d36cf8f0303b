r"""A reward with TRL's signature: one call for a batch, one number for each completion.

qarl train quickstart --out runs/brevity --max-new-tokens 48 \
    --reward math examples/trl_reward.py:brevity --reward-weights 1 0.1
"""

from typing import Any


def brevity(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    """1 for a response of up to 16 tokens, and less for a longer one."""
    return [min(1.0, 16 / max(len(ids), 1)) for ids in completion_ids]
