"""Reinforcement learning for language models, with low-precision rollouts that the learner reproduces in every bit.

__init__.pyi gives editors and type checkers the signatures.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names are imported on first use: a reward's worker needs no torch, and `tbpo_loss` needs no kernels.
_HOMES = {
    "Learner": "qarl.learn.learner",
    "QarlError": "qarl.errors",
    "grade": "qarl.rewards.grade",
    "group_advantages": "qarl.learn.advantages",
    "load": "qarl.sample.policy",
    "tbpo_loss": "qarl.learn.losses",
    "train": "qarl.training.api",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qarl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
