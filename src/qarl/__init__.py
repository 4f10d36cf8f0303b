"""Reinforcement learning for language models, with low-precision rollouts that the learner reproduces in every bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qarl.errors import QarlError
    from qarl.learn.objectives import tbpo_loss
    from qarl.rewards.grade import grade
    from qarl.sample.policy import load
    from qarl.training.api import train

__all__ = ["QarlError", "grade", "load", "tbpo_loss", "train"]

# Names are imported on first use: a reward's worker needs no torch, and `tbpo_loss` needs no kernels.
_HOMES = {
    "QarlError": "qarl.errors",
    "grade": "qarl.rewards.grade",
    "load": "qarl.sample.policy",
    "tbpo_loss": "qarl.learn.objectives",
    "train": "qarl.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qarl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
