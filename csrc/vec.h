// Loads, stores, reductions and elementary functions, written once over the instruction set's vectors.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "kernels.h"
#include QARL_SIMD

namespace qarl {

// Columns of a weight that one GEMM tile covers.
constexpr int kPanel = kLanes * kTileVectors;

constexpr int kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls f(index, count) for each vector of a row. The tail runs the same code on a vector padded with zeros.
template <class F>
QARL_INLINE void for_vectors(int64_t size, F f) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) f(i, kLanes);
  if (i < size) f(i, int(size - i));
}
#define QARL_LAMBDA __attribute__((always_inline))

// Calls f with `count`, from 1 to Max, as a constant.
template <int Max, class F>
QARL_INLINE void with_constant(int64_t count, F f) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, f);
  }
  f(std::integral_constant<int, Max>{});
}

template <class V>
QARL_INLINE V read(const void* from, int count = kLanes) {
  V v{};
  std::memcpy(&v, from, count * (sizeof(V) / kLanes));
  return v;
}

template <class V>
QARL_INLINE void write(void* to, V v, int count = kLanes) {
  std::memcpy(to, &v, count * (sizeof(V) / kLanes));
}

// The nearest bf16 value, ties to even, still in fp32.
QARL_INLINE F32 round_bf16(F32 x) {
  U32 bits = (U32)x;
  return (F32)((x == x ? bits + 0x7FFF + ((bits >> 16) & 1) : splat(0x7FC00000u)) & 0xFFFF0000);
}

QARL_INLINE F32 load(const float* from, int count = kLanes) { return read<F32>(from, count); }
QARL_INLINE F32 load(const bf16* from, int count = kLanes) { return (F32)(widen(read<U16>(from, count)) << 16); }
QARL_INLINE void store(float* to, F32 x, int count = kLanes) { write(to, x, count); }
QARL_INLINE void store(bf16* to, F32 x, int count = kLanes) { write(to, narrow((U32)round_bf16(x) >> 16), count); }

QARL_INLINE float to_float(bf16 x) {
  uint32_t bits = uint32_t(x) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}
QARL_INLINE bf16 to_bf16(float x) { return bf16(((U32)round_bf16(splat(x)))[0] >> 16); }
QARL_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
QARL_INLINE I32 to_int(F32 x) { return __builtin_convertvector(x, I32); }

template <class V>
QARL_INLINE V max(V a, V b) { return a > b ? a : b; }
template <class V>
QARL_INLINE V min(V a, V b) { return a < b ? a : b; }
QARL_INLINE F32 clamp(F32 x, float low, float high) { return min(splat(high), max(splat(low), x)); }
QARL_INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7FFFFFFF); }

QARL_INLINE I32 lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I32>(numbers);
}

// The first `count` lanes of x, and `fill` in the rest.
QARL_INLINE F32 first(F32 x, int count, float fill) {
  return count == kLanes ? x : lane_numbers() < count ? x : splat(fill);
}

// Folds the lanes in halves, always in the same tree.
template <int Half = kLanes / 2, class V, class F, int... Lane>
QARL_INLINE auto fold(V x, F f, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Half) return fold<Half / 2>(f(x, V{x[Lane ^ Half]...}), f, lanes);
  else return x[0];
}
template <class V>
QARL_INLINE auto lane_sum(V x) {
  return fold(x, [](V a, V b) QARL_LAMBDA { return a + b; }, std::make_integer_sequence<int, kLanes>{});
}
template <class V>
QARL_INLINE auto lane_max(V x) {
  return fold(x, [](V a, V b) QARL_LAMBDA { return max(a, b); }, std::make_integer_sequence<int, kLanes>{});
}

// Adding this leaves no bits for a fraction, so the sum rounds half to even. It holds for sizes below 2^22.
constexpr float kRounder = 12582912.f;
QARL_INLINE F32 round_even(F32 x) { return (x + kRounder) - kRounder; }

// e^x = 2^n e^r, with a Taylor polynomial for r within ln(2)/2 of zero. Exactly 0 below -87.
QARL_INLINE F32 exp(F32 x) {
  F32 bounded = clamp(x, -87.f, 87.f);
  F32 shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  F32 sum = splat(1.f / 720);
  QARL_UNROLL
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = fma(sum, r, splat(term));
  return x < -87.f ? F32{} : sum * (F32)(((U32)shifted << 23) + 0x3F800000);
}

}  // namespace qarl
