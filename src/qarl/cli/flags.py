"""Command-line flags made from settings classes, and settings made from what was given."""

import argparse
import types
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from qarl.settings import flag


def add_flags(
    parser: argparse._ActionsContainer, fields: Mapping[str, FieldInfo], only: Collection[str] | None = None
) -> None:
    """Add a flag for each field. A flag that is not given leaves no attribute, so that a recipe's value stands."""
    for name, field in fields.items():
        if only is not None and name not in only:
            continue
        text = " ".join((field.description or "").split())
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if default not in (None, [], {}, (), ""):
            shown = " ".join(map(str, default)) if isinstance(default, list | tuple) else default
            text += f" Default: {shown}."
        parser.add_argument(
            flag(name),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **_shape(field.annotation),
        )


def given(args: argparse.Namespace, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """Those of `fields` that the command line holds, still as text."""
    return {name: value for name, value in vars(args).items() if name in fields}


def _shape(annotation: Any) -> dict[str, Any]:
    """argparse's options for a field of this type. Values stay text, which pydantic converts."""
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType, Annotated):
        return _shape(get_args(annotation)[0])
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"choices": get_args(annotation)}
    if origin in (list, tuple):
        return {"action": "extend", "nargs": "+", "metavar": "VALUE"}
    return {"metavar": {int: "N", float: "X"}.get(annotation, "VALUE")}
