// What the x86 sets with 256-bit vectors share. portable.h describes each operation.
#pragma once

#include <immintrin.h>

#define QARL_LANES 8
#include "simd/types.h"

namespace qarl {

constexpr int kTileVectors = 2, kFloatRows = 6, kIntegerRows = 6;

QARL_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

QARL_INLINE U32 widen(U16 x) { return (U32)_mm256_cvtepu16_epi32((__m128i)x); }
QARL_INLINE I32 widen(I8 x) { return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)x)); }
QARL_INLINE U16 narrow(U32 x) {
  return (U16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
QARL_INLINE I8 narrow(I32 x) {
  __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (I8)_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
}

}  // namespace qarl
