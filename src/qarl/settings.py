"""The base of every component's settings, and how a command puts several together.

A field is at once a command-line flag, a recipe key and a Python keyword. Its docstring is its help.
Checking settings never imports torch, so that a mistake is reported at once.
"""

import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from qarl.errors import QarlError

_Item = TypeVar("_Item")
OneOrMore = Annotated[list[_Item], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]
"""A list, for which one bare value may stand."""

# How alike two names must be spelled, from 0 to 1, for one to be offered in place of the other.
_CLOSE_SPELLING = 0.8
# TRL's names for our settings, where spelling alone would suggest the wrong one or none.
_IN_TRL = {
    "beta": "kl_coef",
    "dataset_name": "data",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "learning_rate": "lr",
    "loss_type": "objective",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "model_name_or_path": "model",
    "num_generations": "samples_per_prompt",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "per_device_train_batch_size": "micro_batch_tokens",
    "report_to": "trackers",
    "reward_funcs": "reward",
    "save_steps": "save_every",
    "train_dataset": "data",
}


class Incidental:
    """Marks a field that a resumed run may set differently: it cannot change the weights, beyond rounding."""


class Settings(BaseModel):
    """The settings of one component."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check a user's values, and name the first bad one in a `QarlError`."""
        _refuse_unknown(values, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as failure:
            raise QarlError(_explain(failure.errors()[0])) from None

    @classmethod
    def taken_from(cls, other: "Settings", **changes: Any) -> Self:
        """The fields that `other` shares with this class, and any changes."""
        return cls.parse(only(dict(other), cls.model_fields) | changes)


@dataclasses.dataclass(frozen=True)
class Composed:
    """A dataclass whose fields are components' `Settings`.

    Users give all values side by side, and each component gets its own. A name that two components have is one setting.
    """

    @classmethod
    def parts(cls) -> dict[str, type[Settings]]:
        return get_type_hints(cls)

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """Every setting, by the name that users give it."""
        fields: dict[str, FieldInfo] = {}
        for part in cls.parts().values():
            for name, field in part.model_fields.items():
                fields.setdefault(name, field)
        return fields

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        _refuse_unknown(values, cls.fields())
        parts = {}
        for name, part in cls.parts().items():
            parts[name] = part.parse(only(values, part.model_fields))
        return cls(**parts)

    def values(self) -> dict[str, Any]:
        """The inverse of `parse`."""
        values: dict[str, Any] = {}
        for part in vars(self).values():
            values |= dict(part)
        return values

    def to_store(self, exclude: Collection[str] = ()) -> dict[str, Any]:
        """Like `values`, with each function replaced by its name."""
        values: dict[str, Any] = {}
        for part in vars(self).values():
            values |= part.model_dump(exclude=set(exclude))
        return values

    def changed(self, **changes: Any) -> Self:
        return self.parse(self.values() | changes)


def only(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. Unlike pathlib's own method, it does not raise for a name such as `~$sums.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def closest(name: str, known: Collection[str]) -> str | None:
    """The setting that a wrong name most likely means. None if no name is close."""
    if _IN_TRL.get(name) in known:
        return _IN_TRL[name]
    matches = difflib.get_close_matches(name, known, n=1, cutoff=_CLOSE_SPELLING)
    return matches[0] if matches else None


def _refuse_unknown(values: Mapping[str, Any], known: Collection[str]) -> None:
    for name in values:
        if name not in known:
            close = closest(name, known)
            advice = f"Did you mean {close}?" if close else "`qarl train --help` lists the settings."
            raise QarlError(f"there is no setting named {name}. {advice}")


def _explain(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in terms of flags."""
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = flag(str(error["loc"][0]))
    if error["type"] == "missing":
        return f"{name} is required. Give it as a flag or in a recipe."
    reason = message[0].lower() + message[1:].rstrip(".")
    return f"{name} cannot be {error['input']!r:.80}: {reason}."
