// One GEMM call, and the preparation of its activations: quantized per row and laid out for the scheme's Dot.
#pragma once

#include "dots.h"
#include "outliers.h"
#include "threads.h"

namespace qarl {

struct Gemm {
  const bf16* x;
  int64_t m;
  const int32_t* offsets;
  const uint32_t* packed;
  const bf16* scales;  // [expert][panel][group][column], or null
  int64_t experts, n, k;
  int format, activations;
  int64_t group;
  const float *bias, *residual;
  float multiplier;
  void* out;
  bool is_fp32;

  // Each group along K is summed in chunks. Each row of x becomes `stride` words:
  // its operands, the start of each chunk's sum, and its own scale.
  int64_t words = 0, groups = 0, group_words = 0, starts_at = 0, scale_at = 0, stride = 0;
  uint32_t* rows = nullptr;
  // Only for int8 in narrow sums.
  Outliers* outliers = nullptr;
  Outlier* outlier_room = nullptr;
};

// Puts each eight values in the order in which a word of nibbles yields them.
template <int Ways, class T>
void deal_eights(T* values, int64_t size) {
  for (int64_t at = 0; at < size; at += 8) {
    T dealt[8];
    for (int i = 0; i < 8; i++) dealt[i % Ways * (8 / Ways) + i / Ways] = values[at + i];
    std::memcpy(values + at, dealt, sizeof dealt);
  }
}

QARL_INLINE uint32_t sum_of(const int32_t* values, int64_t count) {
  int64_t i = 0;
  U32 sums{};
  for (; i + kLanes <= count; i += kLanes) sums += read<U32>(values + i);
  uint32_t total = lane_sum(sums);
  for (; i < count; i++) total += values[i];
  return total;
}

// Writes what each chunk's sum starts from: minus the weights' offset, times the sum of the chunk's codes.
template <class Dot>
void write_starts(const Gemm& g, uint32_t* row) {
  // Narrow sums have the two halves of each word apart.
  constexpr int kUpperHalf = kNarrowSums ? 1 << 16 : 1;
  thread_local Scratch scratch;
  int32_t* word_sums = scratch.get<int32_t>(g.starts_at + kLanes);
  for_vectors(g.starts_at, [&](int64_t i, int n) QARL_LAMBDA {
    U32 x = read<U32>(row + i, n);
    write(word_sums + i, byte_of(x, 0) + byte_of(x, 1) + (byte_of(x, 2) + byte_of(x, 3)) * kUpperHalf);
  });

  uint32_t* start = row + g.starts_at;
  for (int64_t group = 0; group < g.groups; group++) {
    for_chunks<Dot>(g.group_words, [&](int64_t words) QARL_LAMBDA {
      uint32_t total = sum_of(word_sums, words * Dot::kSteps);
      word_sums += words * Dot::kSteps;
      uint32_t low = int16_t(total), high = (total - low) >> 16;
      *start++ = kNarrowSums ? uint16_t(low * -Dot::kOffset) | high * -Dot::kOffset << 16 : total * -Dot::kOffset;
    });
  }
}

// Each of these writes a row's operands, and returns its scale.
template <class Dot>
float write_integers(const Gemm& g, int64_t r, uint32_t* row) {
  const bf16* x = g.x + r * g.k;
  float scale = scale_for(absolute_max(x, g.k), largest_code(kInt8));
  encode_int8(x, g.k, scale, (uint8_t*)row);
  if constexpr (std::is_same_v<Dot, NibbleDot>) deal_eights<2>((uint8_t*)row, g.k);
  else if constexpr (kNarrowSums) g.outliers[r] = move_outliers<Dot::kChunk>(row, g.words, g.outlier_room + 2 * r * g.words);
  write_starts<Dot>(g, row);
  return scale;
}

inline float write_floats(const Gemm& g, int64_t r, uint32_t* row) {
  using Operand = std::conditional_t<kDepth == 1, float, bf16>;
  thread_local Scratch value_scratch, code_scratch;
  float* values = value_scratch.get<float>(g.k + kLanes);
  for_vectors(g.k, [&](int64_t i, int n) QARL_LAMBDA { store(values + i, load(g.x + r * g.k + i, n)); });
  bf16 scale = to_bf16(1.f);
  if (g.activations != kBf16) {
    uint8_t* codes = code_scratch.get<uint8_t>(g.k);
    float divisor = largest_code(g.activations);
    quantize_row(values, g.k, g.activations, g.k, &divisor, 1, codes, &scale);
    decode_row(codes, g.k, g.activations, values);
  }
  for_vectors(g.k, [&](int64_t i, int n) QARL_LAMBDA { store((Operand*)row + i, load(values + i), n); });
  if (g.format == kInt4 && kDepth == 2) deal_eights<4>((Operand*)row, g.k);
  return to_float(scale);
}

template <class Dot>
void prepare_row(const Gemm& g, int64_t r) {
  uint32_t* row = g.rows + r * g.stride;
  std::fill(row + g.starts_at - Dot::kSteps, row + g.starts_at, 0);
  float scale;
  if constexpr (Dot::kInteger) scale = write_integers<Dot>(g, r, row);
  else scale = write_floats(g, r, row);
  std::memcpy(row + g.scale_at, &scale, sizeof scale);
}

}  // namespace qarl
