"""Writes qarl/__init__.pyi from the settings, so that editors complete them: `python docs/make_signatures.py`."""

import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from qarl.learn.settings import LearnerSettings
from qarl.sample.policy_settings import PolicySettings
from qarl.training.settings import TrainSettings

STUB = Path(__file__).parents[1] / "src/qarl/__init__.pyi"
TEMPLATE = '''\
# Written by docs/make_signatures.py. Change the settings' fields, and run that script.
# fmt: off
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from qarl.errors import QarlError as QarlError
from qarl.learn import learner as _learner
from qarl.learn.advantages import group_advantages as group_advantages
from qarl.learn.losses import tbpo_loss as tbpo_loss
from qarl.rewards.grade import grade as grade
from qarl.sample.policy import Policy as _Policy
from qarl.training.api import Run as _Run

__version__: str
__all__ = ["Learner", "QarlError", "grade", "group_advantages", "load", "tbpo_loss", "train"]

def load(
    model: str | os.PathLike[str],
    scheme: {scheme} | None = None,
    *,
{load}
) -> _Policy:
    """A quantized model to sample from and to score with. A run folder brings its own scheme and settings."""

class Learner(_learner.Learner):
    """A model in training: sample with `policy`, then call `forward_backward` and `optim_step`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        scheme: {scheme} | None = None,
        *,
{learner}
    ) -> None: ...

def train(
    recipe: str | os.PathLike[str] | None = None,
    *,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    environment_factory: Callable[..., Any] | None = None,
{train}
) -> _Run:
    """Train, or resume the run in `out`. The keywords are the flags of `qarl train`, and override the recipe."""
'''
# Settings whose validators take more forms than the stored one.
ACCEPTED = {
    "model": "str | os.PathLike[str]",
    "data": "Any",
    "eval_data": "Any",
    "chat_template_args": "dict[str, Any] | str",
}


def render() -> str:
    # A policy skips no prompt, so it refuses max_prompt_tokens.
    apart = {"scheme", "max_prompt_tokens"}
    return TEMPLATE.format(
        scheme=_type(PolicySettings.fields()["scheme"].annotation),
        load=_keywords(PolicySettings.fields(), apart, indent=4),
        learner=_keywords(LearnerSettings.fields(), apart, indent=8),
        train=_keywords(TrainSettings.fields(), set(), indent=4),
    )


def _keywords(fields: dict[str, FieldInfo], left_out: set[str], indent: int) -> str:
    lines = []
    for name, field in fields.items():
        if name not in left_out:
            lines.append(f"{' ' * indent}{name}: {ACCEPTED.get(name) or _type(field.annotation)} = ...,")
    return "\n".join(lines)


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0])
    if origin in (Union, types.UnionType):
        return " | ".join(map(_type, arguments))
    if origin is Literal:
        values = ", ".join(f'"{value}"' for value in arguments)
        return f"Literal[{values}]"
    if origin is list:
        item = _type(arguments[0])
        return f"{item} | Sequence[{item}]"
    if origin is dict:
        return f"dict[{_type(arguments[0])}, {_type(arguments[1])}]"
    if origin is Callable:
        return "Callable[..., Any]"
    if annotation is Path:
        return "str | os.PathLike[str]"
    return "None" if annotation is types.NoneType else annotation.__name__


if __name__ == "__main__":
    STUB.write_text(render(), encoding="utf-8")
