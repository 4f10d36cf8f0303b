"""From codes to the tensor cores' operands by bit tricks, since a card converts whole numbers to floats slowly.

The assembly works on a register of lanes at once, and on each lane alone, so it does not matter which lanes share a
register. The interpreter cannot run assembly, and does the same to one lane at a time.
"""

import triton
import triton.language as tl

from qarl.kernels.cuda.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
# Widening gives the codes times a power of two. Their scales must be multiplied by these, which undoes it exactly.
BF16_UNIT = tl.constexpr(64.0)
INT8_UNIT = tl.constexpr(1 / 16)


@triton.jit
def widen_nibbles(lanes, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """COUNT of each lane's 4-bit codes, side by side: in bf16 from 16-bit lanes, and in int8 from 8-bit ones."""
    if COUNT > 1:
        HALF: tl.constexpr = COUNT // 2
        return side_by_side(widen_nibbles(lanes, FIRST, HALF), widen_nibbles(lanes, FIRST + HALF, HALF))
    elif lanes.dtype == tl.int8:
        return _to_int8(lanes, 4 * FIRST)
    else:
        return _to_bf16(lanes, 4 * FIRST, 4)


@triton.jit
def widen_byte(pairs, BYTE: tl.constexpr):
    """The first or the second of each pair of int8 codes, in bf16."""
    return _to_bf16(pairs, 8 * BYTE, 8)


@triton.jit
def side_by_side(left, right):
    """Concatenate along the rows. Each thread already holds its share of both, so nothing moves."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _to_int8(lanes, START: tl.constexpr):
    """In the high half of a byte, the 4-bit code that begins at bit START reads as 16 times itself, sign and all."""
    if _INTERPRETED:
        return (lanes << (4 - START)) & -16
    else:
        FOUR_LANES: tl.constexpr = f"shl.b32 $0, $1, {4 - START}; and.b32 $0, $0, 0xF0F0F0F0;"
        return tl.inline_asm_elementwise(FOUR_LANES, "=r,r", [lanes], tl.int8, is_pure=True, pack=4)


@triton.jit
def _to_bf16(lanes, START: tl.constexpr, BITS: tl.constexpr):
    """A 64th of the code that begins at bit START.

    A bf16 whose bits are a number n under 256 has the value n * 2**-133. So the code is masked in the low byte, and its
    sign bit flipped to make it positive. One exact multiply-add scales it up and takes away what the flip added.
    """
    IN_BYTE: tl.constexpr = START % 8
    MASK: tl.constexpr = (2**BITS - 1) << IN_BYTE
    SIGN: tl.constexpr = 2 ** (BITS - 1) << IN_BYTE
    if _INTERPRETED:
        bits = ((lanes.to(tl.int32) >> (START - IN_BYTE)) & MASK) ^ SIGN
        value = (bits << 16).to(tl.float32, bitcast=True) * 2.0 ** (127 - IN_BYTE) - 2.0 ** (BITS - 7)
        return (value.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        # The bits of 2**(127 - IN_BYTE) and of -2**(BITS - 7), as bf16.
        FACTOR: tl.constexpr = (254 - IN_BYTE) << 7
        OFFSET: tl.constexpr = 0x8000 | (120 + BITS) << 7
        # Times 0x10001, a constant fills both lanes. lop3's table 0x6A is (a & b) ^ c.
        TWO_LANES: tl.constexpr = f"""{{
            .reg .b32 bits, factor, offset;
            mov.b32 factor, {FACTOR * 0x10001};
            mov.b32 offset, {OFFSET * 0x10001};
            shr.b32 bits, $1, {START - IN_BYTE};
            lop3.b32 bits, bits, {MASK * 0x10001}, {SIGN * 0x10001}, 0x6A;
            fma.rn.bf16x2 $0, bits, factor, offset;
        }}"""
        return tl.inline_asm_elementwise(TWO_LANES, "=r,r", [lanes], tl.bfloat16, is_pure=True, pack=2)
