// AVX-512's intrinsics as plain code, from SIMDe, for testing that build on a CPU without them.
#pragma once

#define QARL_EMULATED_INTRINSICS
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/permutexvar.h>

// SIMDe 0.7 lacks these conversions.
#undef _mm512_cvtsepi32_epi8
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtsepi32_epi8(x) __builtin_convertvector((I32)(x), I8)
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((U16)(x), U32)
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((I8)(x), I32)

// SIMDe's fmadd rounds twice, and the instruction rounds once.
inline simde__m512 fused_multiply_add(simde__m512 a, simde__m512 b, simde__m512 c) {
  for (int lane = 0; lane < 16; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps fused_multiply_add
