"""How the GEMM and attention share out their work. The batch chooses a tile, and no tile changes a bit.

Where a sum is split does change bits, so that depends only on a weight's shape or a token's position.
The choices come from arithmetic on an H100's sizes, and have not been tuned on a card. To try every tile:

    for tile in GEMM_TILES:  # or ATTENTION_TILES
        with forced(tile):
            result = kernels.gemm(x, weight)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from triton.language.target_info import cuda_capability_geq

from qarl.kernels.cuda.launch import INTERPRETED, MOST_REGISTERS, tiles
from qarl.kernels.protocol import PackedWeight
from qarl.quant.formats import BF16, INT4, INT8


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
    rows: int
    """Query heads, of one token or of several."""
    stages: int
    """Keys are found through a page table, so loading them a block further ahead takes two more stages."""
    spread: bool = False
    registers: int | None = None
    """The most that a thread may use. With 168, three programs share a multiprocessor."""


_ROWS_16 = GemmTile(rows=16, columns=64, warps=4, stages=5, spread=True)
_ROWS_32 = GemmTile(rows=32, columns=64, warps=4, stages=4, spread=True)
_ROWS_64 = GemmTile(rows=64, columns=64, warps=4, stages=4, spread=True)
_ROWS_64_WIDE = GemmTile(rows=64, columns=128, warps=4, stages=3, spread=True)
_MEDIUM_SPREAD = GemmTile(rows=64, columns=128, warps=8, stages=3, spread=True)
_MEDIUM_NARROW = GemmTile(rows=64, columns=64, warps=4, stages=3)
_MEDIUM = GemmTile(rows=64, columns=128, warps=8, stages=3)
_LARGE = GemmTile(rows=128, columns=128, warps=8, stages=3)
_HUGE = GemmTile(rows=128, columns=256, warps=8, stages=3)
GEMM_TILES = (
    _ROWS_16,
    _ROWS_32,
    _ROWS_64,
    _ROWS_64_WIDE,
    _MEDIUM_SPREAD,
    _MEDIUM_NARROW,
    _MEDIUM,
    _LARGE,
    _HUGE,
    # Never chosen, but worth timing.
    GemmTile(rows=16, columns=128, warps=4, stages=4, spread=True),
)

_DECODE = AttentionTile(rows=16, stages=5, spread=True)
_PREFILL = AttentionTile(rows=32, stages=5, registers=MOST_REGISTERS)
_SHORT_PREFILL = AttentionTile(rows=16, stages=5, registers=MOST_REGISTERS)
ATTENTION_TILES = (
    _DECODE,
    _PREFILL,
    _SHORT_PREFILL,
    # Never chosen, but worth timing.
    AttentionTile(rows=16, stages=5, spread=True, registers=168),
    AttentionTile(rows=16, stages=3, spread=True, registers=168),
)

ATTENTION_SPLIT = 512
"""Positions. Under 1,024, and a multiple of 64."""
SHORTEST_GEMM_SPLIT = 1024
# About as many as a large card has multiprocessors.
_ENOUGH_PROGRAMS = 128
# Tokens times splits. This bounds the memory that spread attention takes: 130 MiB with 32 heads of 128.
_MOST_SPREAD_SPLITS = 8192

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


def gemm_splits(shape: tuple[int, ...]) -> int:
    """Into how many splits K is cut: enough to fill a card twice at a batch of one. Experts fill it by themselves."""
    *experts, n, k = shape
    if experts:
        return 1
    wanted = tiles(2 * _ENOUGH_PROGRAMS, tiles(n, 64))
    return max(1, min(wanted, k // SHORTEST_GEMM_SPLIT))


def gemm_tile(m: int, weight: PackedWeight, dtype: torch.dtype) -> GemmTile:
    if isinstance(_forced, GemmTile):
        return _forced
    *experts, n, _ = weight.shape
    format = weight.scheme.weights
    rows = tiles(m, experts[0]) if experts else m
    if rows <= 16:
        return _ROWS_16
    if rows <= 32:
        return _ROWS_32

    def fills_the_card(tile: GemmTile) -> bool:
        return tiles(m, tile.rows) * tiles(n, tile.columns) >= _ENOUGH_PROGRAMS

    if rows <= 64 or not fills_the_card(_MEDIUM):
        if format is not INT4:
            return _ROWS_64
        # A wider tile pays for its loads over more 4-bit codes. Before Hopper, w4a8's needs more threads' registers.
        fits = weight.scheme.activations is BF16 or cuda_capability_geq(9)
        return _ROWS_64_WIDE if fits else _MEDIUM_SPREAD

    # The largest tile whose sums fit in registers. Groups, FP8 and the splits of a float sum each need a further sum.
    splits = gemm_splits(weight.shape)
    if splits == 2 and format is INT4 and weight.scheme.activations is INT8 and not cuda_capability_geq(9):
        return _MEDIUM_NARROW
    one_split = splits == 1
    one_sum = format is INT8 or (format is BF16 and one_split)
    if one_sum and dtype is torch.bfloat16 and fills_the_card(_HUGE) and cuda_capability_geq(9):
        return _HUGE
    large_fits = format is not INT4 or (one_split and weight.scheme.activations is BF16)
    return _LARGE if large_fits and fills_the_card(_LARGE) else _MEDIUM


def attention_tile(tokens: int, segments: int, splits: int, head_dim: int) -> AttentionTile:
    if isinstance(_forced, AttentionTile):
        return _forced
    decoding = tokens <= segments
    if decoding and tokens * splits <= _MOST_SPREAD_SPLITS:
        return _DECODE
    # Before Hopper the queries are held in registers, which have no room for 32. Nor have they for 32 wide heads' sums.
    has_room = (INTERPRETED or cuda_capability_geq(9)) and head_dim <= 128
    return _PREFILL if has_room and not decoding else _SHORT_PREFILL
