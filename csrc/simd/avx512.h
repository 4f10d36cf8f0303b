// AVX-512 with VNNI and BF16. portable.h and fp32_dot.h describe each operation.
#pragma once

#include "simd/x86_512.h"

namespace qarl {

constexpr int kNibbleChunk = 0;

// An operand's lane is two bf16 values.
constexpr int kDepth = 2;
QARL_INLINE F32 dot_floats(F32 sum, U32 x, U32 w) {
  return (F32)_mm512_dpbf16_ps((__m512)sum, (__m512bh)w, (__m512bh)x);
}
QARL_INLINE U32 bf16_operand(U32 word, int) { return word; }

// Codes `step` and `step + 4`, looked up among -8 to 7 in bf16. The lookup reads five bits, so the table repeats.
QARL_INLINE U32 nibble_operand(U32 word, int step) {
  const U32 table = {0xC0E0C100, 0xC0A0C0C0, 0xC040C080, 0xBF80C000, 0x3F800000, 0x40404000, 0x40A04080, 0x40E040C0,
                     0xC0E0C100, 0xC0A0C0C0, 0xC040C080, 0xBF80C000, 0x3F800000, 0x40404000, 0x40A04080, 0x40E040C0};
  return (U32)_mm512_permutexvar_epi16((__m512i)(word >> (4 * step)), (__m512i)table);
}

}  // namespace qarl
