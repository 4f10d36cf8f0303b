// AVX-VNNI, for the products alone. They have the bits of AVX2's. portable.h describes each operation.
#pragma once

#include "simd/x86_256.h"

namespace qarl {

// vpdpbusd multiplies unsigned bytes by signed ones.
constexpr int kByteOffset = 128;
using ByteSum = I32;
QARL_INLINE ByteSum dot_bytes(ByteSum sum, U32 x, U32 w) {
  return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}

constexpr bool kNarrowSums = false;
QARL_INLINE I32 byte_total(ByteSum sum) { return sum; }

// As in AVX2.
constexpr int kNibbleChunk = 8;

}  // namespace qarl

#include "simd/fp32_dot.h"
