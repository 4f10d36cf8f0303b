// One row to codes and back, with the same bits as quant.py. Weights and activations share it.
#pragma once

#include "vec.h"

namespace qarl {

constexpr int bits_of(int format) { return format == kBf16 ? 16 : format == kInt4 ? 4 : 8; }
constexpr float largest_code(int format) { return format == kFp8 ? 448.f : format == kInt4 ? 7.f : 127.f; }

// The e4m3 value in the top byte of each lane. Subnormal codes come out too large, and the minimum mends them.
QARL_INLINE F32 decode_fp8(U32 top) {
  F32 normal = (F32)(((top >> 4) & 0x07F00000) + (120u << 23));
  return (F32)((U32)min(normal, fma(normal, splat(2.f), splat(-0x1p-6f))) | (top & 0x80000000));
}

// Compared as integers, a NaN is the largest of all, so it reaches the scale.
template <class T>
QARL_INLINE float absolute_max(const T* x, int64_t size) {
  I32 top{};
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { top = max(top, (I32)abs(load(x + i, n))); });
  return ((F32)splat(uint32_t(lane_max(top))))[0];
}

QARL_INLINE float scale_for(float top, float divisor) {
  float scale = to_float(to_bf16(top / divisor));
  return std::fabs(scale) < 0x1p-100f ? 1.f : scale;
}

// round(x / scale) for bf16 values, without a division. The scale is within 2^-8 of the largest size over 127, so no
// code needs clamping. A quotient of two bf16 values is a tie, or at least 2^-9 from one, and the product with the
// reciprocal is within 2^-15 of it. So rounding that product to 12 binary places first restores the ties.
template <class T>
QARL_INLINE void encode_int8(const T* x, int64_t size, float scale, uint8_t* codes) {
  constexpr float kTwelvePlaces = 3072.f;
  const F32 reciprocal = splat(1.f / scale);
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA {
    F32 rounded = fma(load(x + i, n), reciprocal, splat(kTwelvePlaces)) + (kRounder - kTwelvePlaces);
    write(codes + i, narrow((I32)((U32)rounded - (U32)splat(kRounder))), n);
  });
}

// `row` holds bf16 values in fp32. Each group takes the divisor whose scale leaves the least squared error.
void quantize_row(const float* row, int64_t width, int format, int64_t group, const float* divisors, int candidates,
                  uint8_t* codes, bf16* scales);

// The codes' own values, without their scales.
void decode_row(const uint8_t* codes, int64_t width, int format, float* out);

}  // namespace qarl
