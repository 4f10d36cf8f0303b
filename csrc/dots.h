// How each scheme multiplies. A weight lane is a 32-bit word of codes along K, worth kSteps operands.
// A row of activations is laid out as one word per step, to be broadcast against them.
#pragma once

#include "quantize.h"

namespace qarl {

struct Bf16Dot {
  using Sum = F32;
  using Total = F32;
  static constexpr bool kInteger = false;
  static constexpr int kRows = kFloatRows, kSteps = 2 / kDepth;
  // How many words are summed before the sum is added to the total. 0 is a whole group.
  static constexpr int kChunk = 0;
  static constexpr bool kUnrolled = false;
  static QARL_INLINE U32 operand(U32 word, int step) { return bf16_operand(word, step); }
  static QARL_INLINE Sum step(Sum sum, U32 x, U32 w) { return dot_floats(sum, x, w); }
  static QARL_INLINE Total add(Total total, Sum sum, F32 scale) { return fma(sum, scale, total); }
};

// Decoding needs registers, so these take fewer rows. For more, a panel is decoded once, to bf16.
template <int Codes>
struct DecodingDot : Bf16Dot {
  static constexpr int kRows = 4, kSteps = Codes / kDepth;
};

struct Int4Dot : DecodingDot<8> {
  static QARL_INLINE U32 operand(U32 word, int step) { return nibble_operand(word, step); }
};

struct Fp8Dot : DecodingDot<4> {
  static QARL_INLINE U32 operand(U32 word, int step) {
    auto code = [&](int index) QARL_LAMBDA { return (U32)decode_fp8(word << (24 - 8 * index)); };
    return kDepth == 1 ? code(step) : code(2 * step) >> 16 | code(2 * step + 1);
  }
};

// Integer sums start from a word that cancels the offset with which the weights are stored.
struct NibbleDot {
  using Sum = ByteSum;
  using Total = F32;
  static constexpr bool kInteger = true, kUnrolled = false;
  // The sets with 8 lanes have only 16 registers, and unpacking needs some.
  static constexpr int kRows = kLanes == 8 ? 5 : kIntegerRows, kSteps = 2, kOffset = 8, kChunk = kNibbleChunk;
  static QARL_INLINE U32 operand(U32 word, int step) { return (word >> (4 * step)) & 0x0F0F0F0F; }
  static QARL_INLINE Sum step(Sum sum, U32 x, U32 w) { return dot_bytes(sum, x, w); }
  static QARL_INLINE Total add(Total total, Sum sum, F32 scale) { return fma(to_float(byte_total(sum)), scale, total); }
};

// A row has one scale, so its total stays a whole number to the end.
template <int Chunk>
struct ByteDot : NibbleDot {
  using Total = I32;
  static constexpr int kRows = kIntegerRows, kSteps = 1, kOffset = kByteOffset, kChunk = Chunk;
  static constexpr bool kUnrolled = kNarrowSums;
  static QARL_INLINE U32 operand(U32 word, int) { return word; }
  static QARL_INLINE Total add(Total total, Sum sum, F32) { return total + byte_total(sum); }
};

// Calls f(words) for each chunk of a group. The size of a whole chunk is a constant, which makes f's loop faster.
template <class Dot, class F>
QARL_INLINE void for_chunks(int64_t words, F f) {
  if constexpr (Dot::kChunk > 0) {
    for (; words >= Dot::kChunk; words -= Dot::kChunk) f(Dot::kChunk);
  }
  if (words) f(words);
}

// Calls f() for each word of a chunk. Only a whole chunk of bytes gains from unrolling.
template <class Dot, class F>
QARL_INLINE void for_chunk_words(int64_t words, F f) {
  if (Dot::kUnrolled && words == Dot::kChunk) {
    QARL_UNROLL
    for (int word = 0; word < Dot::kChunk; word++) f();
  } else {
    _Pragma("GCC unroll 1")
    for (int64_t word = 0; word < words; word++) f();
  }
}

}  // namespace qarl
