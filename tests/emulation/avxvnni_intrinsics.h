// AVX-VNNI's intrinsic as plain code, from SIMDe, for testing that build on a CPU that has only AVX2.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
