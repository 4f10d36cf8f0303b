"""How the GEMM and attention share out their work. A batch's size chooses the tile, and no tile changes a bit.

To try every tile of a kernel:

    for tile in GEMM_TILES:  # or ATTENTION_TILES
        with forced(tile):
            result = kernels.gemm(x, weight)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class GemmTile(NamedTuple):
    rows: int
    """Tokens."""
    columns: int
    """Outputs. At least 64, or Hopper would use another tensor-core instruction."""
    warps: int
    stages: int
    """The depth of the pipeline that loads ahead."""
    spread: bool = False
    """Whether each split of the sum gets a program of its own. Otherwise one program takes them in turn."""


class AttentionTile(NamedTuple):
    """Its shape is fixed, since that sets the order in which a row's weights are added."""

    stages: int
    spread: bool = False


GEMM_TILES = (
    GemmTile(rows=16, columns=64, warps=4, stages=4),
    GemmTile(rows=64, columns=64, warps=4, stages=4),
    GemmTile(rows=64, columns=128, warps=8, stages=3),
    GemmTile(rows=128, columns=128, warps=8, stages=3),
)
ATTENTION_TILES = (AttentionTile(stages=2), AttentionTile(stages=3))

_forced: GemmTile | AttentionTile | None = None


@contextmanager
def forced(tile: GemmTile | AttentionTile) -> Iterator[None]:
    """Within this, the tile's kernel uses it for every batch. For tuning and tests."""
    global _forced
    before, _forced = _forced, tile
    try:
        yield
    finally:
        _forced = before


def gemm_tile() -> GemmTile:
    return _forced if isinstance(_forced, GemmTile) else GEMM_TILES[2]


def attention_tile() -> AttentionTile:
    return _forced if isinstance(_forced, AttentionTile) else ATTENTION_TILES[0]
