"""RoPE on a head that is held as two tiles, each of half its channels."""

import triton
import triton.language as tl


@triton.jit
def channel_pairs(column, HEAD_DIM: tl.constexpr, ROTATED: tl.constexpr):
    """The channel that each column of the first tile holds, and that of the second.

    The first `ROTATED // 2` columns hold the pairs that RoPE mixes, and the rest share out the other channels.
    """
    if ROTATED == HEAD_DIM or ROTATED == 0:
        return column, column + HEAD_DIM // 2
    else:
        turns = column < ROTATED // 2
        return column + tl.where(turns, 0, ROTATED // 2), column + tl.where(turns, ROTATED // 2, HEAD_DIM // 2)


@triton.jit
def rotate(first, second, rope, position, column, is_value, ROTATED: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """Rotate the fp32 rows that are queries or keys. A scaled table has no inverse here: the backward is TRANSPOSED."""
    if ROTATED > 0:
        has_angle = column < ROTATED // 2
        angles = rope + position * ROTATED + column
        cos = tl.load(angles, has_angle, other=0)
        sin = tl.load(angles + ROTATED // 2, has_angle, other=0)
        if TRANSPOSED:
            sin = -sin
        turns = has_angle & ~is_value
        turned_first = first * cos - second * sin
        turned_second = second * cos + first * sin
        first = tl.where(turns, turned_first, first)
        second = tl.where(turns, turned_second, second)
    return first, second
