"""4-bit codes, repacked so that the GEMM widens them with a few bit operations and no exchange between threads.

The GEMM walks a row of codes in steps. A step is cut into parts, which are laid over each other: a lane holds the code
at one place of each part. Lanes are as wide as the activations, so there are four parts for bf16 and two for int8.

    codes of a step:   a0 a1 .. a31 | b0 b1 .. b31 | c0 c1 .. c31 | d0 d1 .. d31
    its 16-bit lanes:  d0c0b0a0  d1c1b1a1  ..  d31c31b31a31

A shift and a mask then turn a register of lanes into a register of one part's operands, much as in Marlin.
Lanes are stored as [experts, steps, outputs, lanes], so that what a tile reads in a step is contiguous. Scales are
[experts, pieces, outputs] in fp32, because a card cannot copy less than four bytes ahead of their use.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.cuda.launch import BLOCK, launch, power_of_two, tiles
from qarl.kernels.protocol import PackedWeight
from qarl.quant.formats import INT8, QuantizedWeight, Scheme

# The shortest K of an int8 tensor-core instruction.
_SHORTEST_PIECE = 32
_LONGEST_PIECE = 128


class Layout(NamedTuple):
    """Lengths along K, in codes."""

    group: int
    piece: int
    """What the tensor cores add up before it is scaled: a whole group, unless that is very long."""
    padded_group: int
    """A group with the zeros that fill its last piece."""
    part: int
    step: int
    steps: int


def layout_of(scheme: Scheme, k: int) -> Layout:
    group = scheme.group or k
    piece = min(_LONGEST_PIECE, max(_SHORTEST_PIECE, power_of_two(group)))
    padded_group = tiles(group, piece) * piece
    if scheme.activations is INT8:
        part, step = piece, 2 * piece
    else:
        part, step = 32, 128
    return Layout(group, piece, padded_group, part, step, steps=tiles(k // group * padded_group, step))


def pack(weight: QuantizedWeight) -> PackedWeight:
    *experts, n, k = weight.shape
    layout = layout_of(weight.scheme, k)
    dtype = torch.int8 if weight.scheme.activations is INT8 else torch.int16
    lanes = weight.codes.new_empty(*experts, layout.steps, n, layout.part, dtype=dtype)
    _launch(_pack, weight.codes, lanes, layout)

    assert weight.scales is not None
    by_piece = weight.scales.mT.repeat_interleave(layout.padded_group // layout.piece, dim=-2)
    scales = by_piece.new_zeros(*experts, layout.steps * layout.step // layout.piece, n, dtype=torch.float32)
    scales[..., : by_piece.shape[-2], :] = by_piece
    return PackedWeight(lanes, scales, weight.scheme, weight.shape)


def unpack(weight: PackedWeight) -> QuantizedWeight:
    *rows, k = weight.shape
    layout = layout_of(weight.scheme, k)
    pairs = weight.codes.new_empty(*rows, k // 2, dtype=torch.uint8)
    _launch(_unpack, pairs, weight.codes, layout)

    assert weight.scales is not None
    by_group = weight.scales[..., :: layout.padded_group // layout.piece, :]
    scales = by_group.mT[..., : k // layout.group].to(torch.bfloat16, memory_format=torch.contiguous_format)
    return QuantizedWeight(pairs, scales, weight.scheme)


def _launch(kernel: triton.JITFunction, pairs: Tensor, lanes: Tensor, layout: Layout) -> None:
    """A program moves one step of a few rows."""
    *experts, n, pairs_per_row = pairs.shape
    rows = BLOCK // layout.step
    launch(
        kernel, (layout.steps, tiles(n, rows), math.prod(experts)), pairs, lanes, N=n, K=2 * pairs_per_row,
        GROUP=layout.group, PADDED_GROUP=layout.padded_group, PART=layout.part, STEP=layout.step, ROWS=rows,
    )  # fmt: skip


@triton.jit
def _pack(
    pairs, lanes, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    PART: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    pairs_at, has_pair, lanes_at, has_lane = _places(N, K, GROUP, PADDED_GROUP, PART, STEP, ROWS)
    # Codes come with 8 added, so 0x88 is a pair of zeros. Lanes hold them in two's complement.
    pair = tl.load(pairs + pairs_at, has_pair, other=0x88).to(tl.int32) ^ 0x88
    parts = tl.reshape(tl.join(pair & 15, pair >> 4), (ROWS, STEP // PART, PART))
    shifts = 4 * tl.arange(0, STEP // PART)[None, :, None]
    tl.store(lanes + lanes_at, tl.sum(parts << shifts, 1).to(lanes.dtype.element_ty), has_lane)


@triton.jit
def _unpack(
    pairs, lanes, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    PART: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    pairs_at, has_pair, lanes_at, has_lane = _places(N, K, GROUP, PADDED_GROUP, PART, STEP, ROWS)
    lane = tl.load(lanes + lanes_at, has_lane, other=0).to(tl.int32)
    shifts = 4 * tl.arange(0, STEP // PART)[None, :, None]
    parts = (lane[:, None, :] >> shifts) & 15
    low, high = tl.split(tl.reshape(parts, (ROWS, STEP // 2, 2)))
    tl.store(pairs + pairs_at, ((low | high << 4) ^ 0x88).to(tl.uint8), has_pair)


@triton.jit
def _places(
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, PART: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Where the program's codes lie among the pairs and among the lanes, each with its mask."""
    step = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    pair = step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :]
    has_pair = row < N
    if PADDED_GROUP != GROUP:
        group, in_group = pair // (PADDED_GROUP // 2), pair % (PADDED_GROUP // 2)
        pair = group * (GROUP // 2) + in_group
        has_pair = has_pair & (in_group < GROUP // 2)
    pairs_at = (expert * N + row) * (K // 2) + pair
    lanes_at = ((expert * tl.num_programs(0) + step) * N + row) * PART + tl.arange(0, PART)[None, :]
    return pairs_at, has_pair & (pair < K // 2), lanes_at, row < N
