// The dot product of 16-bit integers, which only the backward uses. Each 32-bit lane holds a pair of them.
#pragma once

#include "vec.h"

namespace qarl {

// dot_pairs adds both products of each lane's signed pairs. Where no instruction does that, floats are faster.
#if defined(__AVX512VNNI__) && QARL_LANES == 16
constexpr bool kHasPairDot = true;
QARL_INLINE U32 dot_pairs(U32 sum, U32 a, U32 b) { return (U32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#elif defined(__AVXVNNI__) && QARL_LANES == 8
constexpr bool kHasPairDot = true;
QARL_INLINE U32 dot_pairs(U32 sum, U32 a, U32 b) { return (U32)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b); }
#elif defined(__AVX2__) && QARL_LANES == 8
constexpr bool kHasPairDot = true;
QARL_INLINE U32 dot_pairs(U32 sum, U32 a, U32 b) { return sum + (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
constexpr bool kHasPairDot = false;
QARL_INLINE U32 dot_pairs(U32 sum, U32 a, U32 b) {
  I32 low = ((I32)(a << 16) >> 16) * ((I32)(b << 16) >> 16);
  I32 high = ((I32)a >> 16) * ((I32)b >> 16);
  return sum + (U32)low + (U32)high;
}
#endif

// Rounds `low * multiplier` and `high * multiplier` to a pair. Adding kRounder leaves the integer in the low bits.
QARL_INLINE U32 round_pair(F32 low, F32 low_multiplier, F32 high, F32 high_multiplier) {
  U32 low_bits = (U32)fma(low, low_multiplier, splat(kRounder));
  U32 high_bits = (U32)fma(high, high_multiplier, splat(kRounder));
  return (low_bits & 0xFFFF) | high_bits << 16;
}

}  // namespace qarl
