// What attention and its backward share.
#pragma once

#include "quantize.h"
#include "softmax.h"
#include "vec.h"

namespace qarl {

// How many vectors of sums each head has going. With fewer, each product would wait for the one before.
constexpr int kSumVectors = 4;
// Pages are scattered, so the hardware cannot foresee them. They are prefetched this many runs ahead.
constexpr int kRunsAhead = 2;

// The first `count` slots of a page, which hold consecutive positions. The first `skipped` lie before the window.
// `position` is that of slot 0, counted from the start of the token's first run.
struct Run {
  const uint32_t* page;
  int64_t position, skipped, count;
};

// The first position whose key a token sees.
inline int64_t window_start(int64_t position, int64_t window) { return std::max<int64_t>(0, position + 1 - window); }

// One row of the RoPE table: cosines and then sines, for a head's first `size` channels.
struct Angles {
  const float* values;
  int64_t size;
};

struct Rope {
  const float* table;
  int64_t size;
  Angles at(int64_t position) const { return {table + position * size, size}; }
};

// Calls f(first dimension, number of vectors as a constant) to cover a value, which is padded to whole panels.
template <class F>
QARL_INLINE void for_value_vectors(int64_t head_dim, F f) {
  int64_t d = 0, padded = round_up(head_dim, kPanel);
  for (; d + kSumVectors * kLanes <= padded; d += kSumVectors * kLanes) f(d, std::integral_constant<int, kSumVectors>{});
  if (d < padded) f(d, std::integral_constant<int, kTileVectors>{});
}

inline void copy_widened(const bf16* from, int64_t size, float* to) {
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { store(to + i, load(from + i, n), n); });
}

// One head's key or value as the int8 cache holds it: writes the codes, and returns their scale.
inline bf16 quantize_head(const float* row, int64_t head_dim, int8_t* codes) {
  float scale = scale_for(absolute_max(row, head_dim), largest_code(kInt8));
  encode_int8(row, head_dim, scale, (uint8_t*)codes);
  return to_bf16(scale);
}

// RoPE, or with `direction` -1 its transpose.
template <class T>
QARL_INLINE void rotate(const T* x, Angles angles, float direction, int64_t head_dim, bf16* out) {
  int64_t half = angles.size / 2;
  for_vectors(half, [&](int64_t i, int n) QARL_LAMBDA {
    F32 a = load(x + i, n), b = load(x + half + i, n);
    F32 cos = load(angles.values + i, n), sin = load(angles.values + half + i, n) * direction;
    store(out + i, a * cos - b * sin, n);
    store(out + half + i, b * cos + a * sin, n);
  });
  for_vectors(head_dim - angles.size, [&](int64_t i, int n) QARL_LAMBDA {
    store(out + angles.size + i, load(x + angles.size + i, n), n);
  });
}

}  // namespace qarl
