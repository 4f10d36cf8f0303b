"""Advantages: how much better each response did than the others sampled for its prompt."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.learn.user_functions import NamedFunction

STD_FLOOR = 1e-6

Advantage = Callable[[Tensor], Tensor]
"""From `[groups, samples]` rewards, where NaN is a missing one, to fp32 advantages of that shape."""


def group_advantages(rewards: Tensor | Sequence[Sequence[float | None]], scale_by_std: bool = True) -> Tensor:
    """Centre `[groups, samples]` rewards on each group's mean, and divide by its sample standard deviation.

    A reward that is None or not finite is missing: it is left out of its group's statistics and gets advantage 0.
    The result is an fp32 tensor of the same shape.
    """
    table = _as_table(rewards)
    if table is None:
        raise QarlError("rewards must be numbers of shape [groups, samples]: one row for each prompt's responses.")
    present = table.isfinite()
    count = present.sum(-1, keepdim=True)
    # Subtract the best reward first, so that equal rewards become exact zeros. Their mean can be off by a rounding.
    best = table.where(present, -torch.inf).amax(-1, keepdim=True)
    shifted = (table - best).where(present, 0)
    mean = shifted.sum(-1, keepdim=True) / count
    centered = (shifted - mean).where(present, 0)
    if scale_by_std:
        variance = centered.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)
        centered /= variance.sqrt() + STD_FLOOR
    return centered.float()


def raw_advantages(rewards: Tensor) -> Tensor:
    return rewards.where(rewards.isfinite(), 0).float()


ADVANTAGES: dict[str, Advantage] = {
    "normalized": group_advantages,
    "centered": partial(group_advantages, scale_by_std=False),
    "raw": raw_advantages,
}


def load_advantage(choice: str | Callable[..., Any]) -> Advantage:
    if isinstance(choice, str) and choice in ADVANTAGES:
        return ADVANTAGES[choice]
    return partial(_call_checked, NamedFunction.load("advantage", choice))


def _call_checked(function: NamedFunction, rewards: Tensor) -> Tensor:
    result = function(rewards.clone())
    advantages = _as_table(result)
    if advantages is None or advantages.shape != rewards.shape:
        found = f"shape {list(result.shape)}" if hasattr(result, "shape") else f"{result!r:.60}"
        raise function.failure(f"returned {found}. It must return the rewards' shape, {list(rewards.shape)}.")

    advantages = advantages.float().cpu()
    missing = rewards.isnan()
    not_finite = ~advantages.isfinite()
    # A plain mean over a group with a missing reward is NaN. Such a group is left out, and the run goes on.
    if (not_finite & ~missing.any(1, keepdim=True)).any():
        raise function.failure("returned NaN or infinity. If it divides by a group's spread, add a small number to it.")
    return advantages.masked_fill(missing | not_finite, 0)


def _as_table(values: Any) -> Tensor | None:
    """`values` as a 2-D float64 tensor, or None if they are not one."""
    try:
        table = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    except (TypeError, ValueError, RuntimeError):
        return None
    return table.double() if table.ndim == 2 and table.shape[1] else None
