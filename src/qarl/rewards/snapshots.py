"""A copy of an episode's environment, for rewards that take TRL's `environments`. They run in another process."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle

from qarl.user_code import UserFunction, load_function

LARGEST_ATTRIBUTE = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    source: str | None
    """The text that loads the environment, if it was given as one."""
    module: str
    pickled_class: bytes
    attributes: dict[str, bytes]

    def restore(self) -> Any:
        # Loading the user's file makes its classes importable.
        if self.source and self.module not in sys.modules:
            load_function(self.source)
        cls = cloudpickle.loads(self.pickled_class)
        instance = cls.__new__(cls)
        for name, pickled in self.attributes.items():
            with contextlib.suppress(Exception):
                object.__setattr__(instance, name, cloudpickle.loads(pickled))
        return instance


def take_snapshot(instance: Any, source: UserFunction | None) -> Snapshot:
    """Attributes that cannot be pickled, such as a client or a lock, or that are very large, are left out."""
    attributes = {}
    for name, value in _attributes(instance).items():
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(value)
            if len(pickled) <= LARGEST_ATTRIBUTE:
                attributes[name] = pickled
    cls = type(instance)
    return Snapshot(source if isinstance(source, str) else None, cls.__module__, cloudpickle.dumps(cls), attributes)


def _attributes(instance: Any) -> dict[str, Any]:
    """Python gives an object's state as a dict, or as two if it has slots."""
    state: Any = object.__getstate__(instance) or {}
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state
