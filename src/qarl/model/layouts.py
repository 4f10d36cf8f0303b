"""Where each of our weights lies in a family's checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qarl.model.specs import Shape

ALL = slice(None)

Layout = Mapping[str, str]
"""Maps our name of a weight within a layer to the checkpoint's. A weight that is left out has the same name in both.

A stored name with `{expert}` in it stands for one tensor for each expert. Weights that map to the same stored name
lie in that one tensor, stacked along the outputs in the order of the forward. List them in that order.
"""


@dataclass(frozen=True)
class Layouts:
    published: Layout = field(default_factory=dict)
    """As the family's models are on the hub. Models are saved in this layout."""
    in_memory: Layout = field(default_factory=dict)
    """As transformers holds them, and as it saves them with `save_original_format=False`."""
    per_expert: Layout | None = None
    """Only for a family that is published with its experts stacked: each expert apart, as vLLM takes their codes."""


class Piece(NamedTuple):
    """`ours[part]` is `stored[stored_part]`."""

    stored: str
    stored_shape: Shape
    part: Any = ALL
    stored_part: Any = ALL


def pieces(name: str, shapes: Mapping[str, Shape], layout: Layout) -> list[Piece]:
    """The stored tensors that make up one of our weights. `shapes` holds all of the model's."""
    shape = shapes[name]
    stored = stored_name(name, layout)

    if "{expert}" in stored:
        return [Piece(stored.format(expert=expert), shape[1:], part=expert) for expert in range(shape[0])]

    stacked = stacked_with(name, layout)
    if len(stacked) == 1:
        return [Piece(stored, shape)]
    sizes = [shapes[each][-2] for each in stacked]
    start = sum(sizes[: stacked.index(name)])
    outputs = slice(start, start + shape[-2])
    return [Piece(stored, (*shape[:-2], sum(sizes), shape[-1]), stored_part=(..., outputs, ALL))]


def stored_name(name: str, layout: Layout) -> str:
    layer, within_layer = _split_at_layer(name)
    return layer + layout.get(within_layer, within_layer)


def stacked_with(name: str, layout: Layout) -> list[str]:
    """All of our weights that lie in the same stored tensor as this one, in order."""
    layer, within_layer = _split_at_layer(name)
    if within_layer not in layout:
        return [name]
    return [layer + ours for ours, theirs in layout.items() if theirs == layout[within_layer]]


def _split_at_layer(name: str) -> tuple[str, str]:
    within_layer = re.sub(r"^model\.layers\.\d+\.", "", name)
    return name.removesuffix(within_layer), within_layer
