// AVX2 with FMA. portable.h describes each operation.
#pragma once

#include "simd/x86_256.h"

namespace qarl {

// vpmaddubsw multiplies unsigned bytes by signed ones. Leaving its sums in 16 bits halves the instructions.
constexpr int kByteOffset = 128;
constexpr bool kNarrowSums = true;
typedef uint16_t ByteSum __attribute__((vector_size(32)));
QARL_INLINE ByteSum dot_bytes(ByteSum sum, U32 x, U32 w) {
  sum += (ByteSum)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  // In an unrolled loop, GCC would put the additions off until the products no longer fit in registers.
  asm volatile("" : "+x"(sum));
  return sum;
}
QARL_INLINE I32 byte_total(ByteSum sum) { return (I32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

// This many words of nibbles always fit in a narrow sum.
constexpr int kNibbleChunk = 8;

}  // namespace qarl

#include "simd/fp32_dot.h"
