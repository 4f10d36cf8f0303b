#include "quantize.h"

#include "threads.h"

namespace qarl {
namespace {

QARL_INLINE F32 round_int4(F32 x) { return round_even(clamp(x, -8.f, 7.f)); }

// Errors are counted in whole 1024ths of the largest value, so that their sum is exact in any order.
float search_scale(const float* x, int64_t size, float top, const float* divisors, int candidates) {
  float unit = 1024.f / std::max(top, 0x1p-100f), best = 1.f;
  int32_t least = INT32_MAX;
  for (int c = 0; c < candidates; c++) {
    float scale = scale_for(top, divisors[c]);
    I32 squares{};
    for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA {
      F32 value = load(x + i, n);
      I32 error = to_int((value - round_int4(value / scale) * scale) * unit);
      squares += error * error;
    });
    int32_t total = lane_sum(squares);
    best = total < least ? scale : best;
    least = std::min(total, least);
  }
  return best;
}

QARL_INLINE I32 encode_fp8(F32 x) {
  F32 size = min(abs(x), splat(448.f));
  F32 rounder = max((F32)((U32)size & 0x7F800000), splat(0x1p-6f)) * 0x1p20f;
  F32 rounded = (size + rounder) - rounder;
  I32 code = rounded < 0x1p-6f ? to_int(rounded * 512.f) : ((I32)rounded >> 20) - (120 << 3);
  return code | (((I32)x >> 31) << 7);
}

template <class Encode>
QARL_INLINE void encode(const float* x, int64_t size, float scale, uint8_t* codes, Encode f) {
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { write(codes + i, narrow(f(load(x + i, n) / scale)), n); });
}

}  // namespace

void quantize_row(const float* row, int64_t width, int format, int64_t group, const float* divisors, int candidates,
                  uint8_t* codes, bf16* scales) {
  thread_local Scratch scratch;
  uint8_t* bytes = format == kInt4 ? scratch.get<uint8_t>(width) : codes;
  for (int64_t at = 0; at < width; at += group) {
    const float* x = row + at;
    float top = absolute_max(x, group);
    float scale = candidates > 1 ? search_scale(x, group, top, divisors, candidates) : scale_for(top, divisors[0]);
    *scales++ = to_bf16(scale);
    if (format == kInt8)
      encode_int8(x, group, scale, bytes + at);
    else if (format == kInt4)
      encode(x, group, scale, bytes + at, [](F32 v) QARL_LAMBDA { return to_int(round_int4(v)) + 8; });
    else
      encode(x, group, scale, bytes + at, [](F32 v) QARL_LAMBDA { return encode_fp8(v); });
  }
  if (format == kInt4)
    for (int64_t i = 0; i < width / 2; i++) codes[i] = bytes[2 * i] | bytes[2 * i + 1] << 4;
}

void decode_row(const uint8_t* __restrict codes, int64_t width, int format, float* __restrict out) {
  if (format == kInt4) {
    for (int64_t i = 0; i < width / 2; i++) {
      out[2 * i] = (codes[i] & 15) - 8;
      out[2 * i + 1] = (codes[i] >> 4) - 8;
    }
  } else if (format == kBf16) {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA { store(out + i, load((const bf16*)codes + i, n), n); });
  } else {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      I32 code = widen(read<I8>(codes + i, n));
      store(out + i, format == kInt8 ? to_float(code) : decode_fp8((U32)code << 24), n);
    });
  }
}

void quantize(const void* x, bool is_fp32, int64_t rows, int64_t width, int format, int64_t group,
              const float* divisors, int candidates, uint8_t* codes, bf16* scales) {
  parallel_for(rows, width * candidates / 2, [=](int64_t r) {
    thread_local Scratch scratch;
    float* row = scratch.get<float>(width + kLanes);
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      int64_t at = r * width + i;
      store(row + i, is_fp32 ? round_bf16(load((const float*)x + at, n)) : load((const bf16*)x + at, n));
    });
    quantize_row(row, width, format, group, divisors, candidates, codes + r * width * bits_of(format) / 8,
                 scales + r * (width / group));
  });
}

void dequantize(const uint8_t* codes, const bf16* scales, int64_t rows, int64_t width, int format, int64_t group,
                void* out, bool is_fp32) {
  parallel_for(rows, width / 3, [=](int64_t r) {
    thread_local Scratch scratch;
    float* row = scratch.get<float>(width);
    decode_row(codes + r * width * bits_of(format) / 8, width, format, row);
    const bf16* row_scales = scales + r * (width / group);
    for (int64_t at = 0; at < width; at += group) {
      float scale = to_float(*row_scales++);
      for_vectors(group, [&](int64_t i, int n) QARL_LAMBDA {
        F32 value = load(row + at + i, n) * scale;
        is_fp32 ? store((float*)out + r * width + at + i, value, n) : store((bf16*)out + r * width + at + i, value, n);
      });
    }
  });
}

}  // namespace qarl
