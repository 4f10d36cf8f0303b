// NEON with the dot-product extension. portable.h describes each operation.
#pragma once

#include <arm_neon.h>

#define QARL_LANES 4
#include "simd/types.h"

namespace qarl {

constexpr int kTileVectors = 4, kFloatRows = 5, kIntegerRows = 5;

QARL_INLINE F32 fma(F32 a, F32 b, F32 c) { return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }

QARL_INLINE U32 widen(U16 x) { return (U32)vmovl_u16((uint16x4_t)x); }
QARL_INLINE I32 widen(I8 x) { return __builtin_convertvector(x, I32); }
QARL_INLINE U16 narrow(U32 x) { return (U16)vmovn_u32((uint32x4_t)x); }
QARL_INLINE I8 narrow(I32 x) { return __builtin_convertvector(x, I8); }

constexpr int kByteOffset = 0;
using ByteSum = I32;
QARL_INLINE ByteSum dot_bytes(ByteSum sum, U32 x, U32 w) { return (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x); }

constexpr bool kNarrowSums = false;
QARL_INLINE I32 byte_total(ByteSum sum) { return sum; }

constexpr int kNibbleChunk = 0;

}  // namespace qarl

#include "simd/fp32_dot.h"
