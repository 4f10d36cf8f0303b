// What the x86 sets with 512-bit vectors share, which includes VNNI. portable.h describes each operation.
#pragma once

#ifndef QARL_EMULATED_INTRINSICS
#include <immintrin.h>
#endif

#define QARL_LANES 16
#include "simd/types.h"

namespace qarl {

constexpr int kTileVectors = 4, kFloatRows = 6, kIntegerRows = 6;

QARL_INLINE F32 fma(F32 a, F32 b, F32 c) { return (F32)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }

QARL_INLINE U32 widen(U16 x) { return (U32)_mm512_cvtepu16_epi32((__m256i)x); }
QARL_INLINE I32 widen(I8 x) { return (I32)_mm512_cvtepi8_epi32((__m128i)x); }
QARL_INLINE U16 narrow(U32 x) { return __builtin_convertvector(x, U16); }
// GCC would convert these lanes one by one.
QARL_INLINE I8 narrow(I32 x) { return (I8)_mm512_cvtsepi32_epi8((__m512i)x); }

// vpdpbusd multiplies unsigned bytes by signed ones.
constexpr int kByteOffset = 128;
using ByteSum = I32;
QARL_INLINE ByteSum dot_bytes(ByteSum sum, U32 x, U32 w) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

constexpr bool kNarrowSums = false;
QARL_INLINE I32 byte_total(ByteSum sum) { return sum; }

}  // namespace qarl
