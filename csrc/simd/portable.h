// Any CPU. This header also states what every instruction set supplies.
#pragma once

#define QARL_LANES 4
#include "simd/types.h"

namespace qarl {

// A GEMM tile keeps rows x kTileVectors accumulators in registers.
constexpr int kTileVectors = 2, kFloatRows = 4, kIntegerRows = 4;

// a * b + c. Whether it rounds once or twice is fixed for an instruction set.
QARL_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

// Conversions between lanes and narrower integers. The values fit.
QARL_INLINE U32 widen(U16 x) { return __builtin_convertvector(x, U32); }
QARL_INLINE I32 widen(I8 x) { return __builtin_convertvector(x, I32); }
QARL_INLINE U16 narrow(U32 x) { return __builtin_convertvector(x, U16); }
QARL_INLINE I8 narrow(I32 x) { return __builtin_convertvector(x, I8); }

// Adds the products of each lane's four bytes. Those of x are signed, and those of w have kByteOffset added,
// which makes them signed if it is 0 and unsigned if it is 128. Codes of 4 bits fit either way.
constexpr int kByteOffset = 0;
using ByteSum = I32;
QARL_INLINE ByteSum dot_bytes(ByteSum sum, U32 x, U32 w) {
  QARL_UNROLL
  for (int shift = 0; shift < 32; shift += 8) sum += ((I32)(x << shift) >> 24) * ((I32)(w << shift) >> 24);
  return sum;
}

// Whether a ByteSum is really two sums of 16 bits, which byte_total joins. outliers.h keeps those from overflowing.
constexpr bool kNarrowSums = false;
QARL_INLINE I32 byte_total(ByteSum sum) { return sum; }

// How many words of 4-bit codes are summed as integers before they are scaled, which rounds. 0 is a whole group.
constexpr int kNibbleChunk = 0;

}  // namespace qarl

#include "simd/fp32_dot.h"
