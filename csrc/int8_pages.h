// The int8 cache: writing a token, and attending to the tokens that are written. Queries and sums stay in floats.
// For each key head, a page holds the keys' scales, the values' scales, the keys' codes as [dimension][slot],
// and the values' codes as [panel of dimensions][slot][dimension].
#pragma once

#include "attention.h"
#include "threads.h"

namespace qarl {
namespace {

struct Int8Pages {
  int64_t head_dim;
  // In bytes from the start of the page.
  int64_t keys_at = 2 * kPageSize * sizeof(bf16), values_at = keys_at + kPageSize * head_dim;
  int64_t head_words = (values_at + kPageSize * round_up(head_dim, kPanel)) / 4;
};

QARL_INLINE F32 load_codes(const int8_t* from) { return to_float(widen(read<I8>(from))); }

void write_token(const Int8Pages& shape, const bf16* key, const bf16* value, uint32_t* page, int64_t slot) {
  thread_local Scratch row_scratch, code_scratch;
  const int64_t size = shape.head_dim, padded = round_up(size, kPanel);
  float* row = row_scratch.get<float>(size);
  int8_t *codes = code_scratch.get<int8_t>(padded), *bytes = (int8_t*)page;
  bf16* scales = (bf16*)page;

  copy_widened(key, size, row);
  scales[slot] = quantize_head(row, size, codes);
  int8_t* keys = bytes + shape.keys_at + slot;
  for (int64_t d = 0; d < size; d++) keys[d * kPageSize] = codes[d];

  copy_widened(value, size, row);
  scales[kPageSize + slot] = quantize_head(row, size, codes);
  std::fill(codes + size, codes + padded, 0);
  int8_t* values = bytes + shape.values_at + slot * kPanel;
  for (int64_t d = 0; d < size; d += kPanel) std::memcpy(values + d * kPageSize, codes + d, kPanel);
}

// Lays out the scores and the values' scales by position.
// Lanes outside a run land on positions that the next run overwrites or the softmax leaves out.
template <int Heads>
void score_keys(const Int8Pages& shape, const float* queries, const Run* runs, int64_t run_count, float* scores,
                int64_t stride, float* value_scales) {
  constexpr int kPerPage = kPageSize / kLanes;
  const int64_t size = shape.head_dim;
  for (int64_t first = 0; first < run_count * kPerPage; first += kSumVectors) {
    const int8_t *keys[kSumVectors], *next_page[kSumVectors];
    const bf16* scales[kSumVectors];
    int64_t positions[kSumVectors];
    F32 sums[Heads][kSumVectors];
    QARL_UNROLL
    for (int v = 0; v < kSumVectors; v++) {
      int64_t vector = std::min(first + v, run_count * kPerPage - 1), slot = vector % kPerPage * kLanes;
      const Run& run = runs[vector / kPerPage];
      keys[v] = (const int8_t*)run.page + shape.keys_at + slot;
      scales[v] = (const bf16*)run.page + slot;
      positions[v] = run.position + slot;
      next_page[v] = (const int8_t*)runs[std::min((vector + kSumVectors) / kPerPage, run_count - 1)].page;
      __builtin_prefetch(next_page[v], 0, 2);
      QARL_UNROLL
      for (int h = 0; h < Heads; h++) sums[h][v] = F32{};
    }
    for (int64_t d = 0; d < size; d++) {
      // A line of the next page for every few dimensions. Asking again costs less than a branch.
      QARL_UNROLL
      for (int v = 0; v < kSumVectors; v += kPerPage) __builtin_prefetch(next_page[v] + shape.keys_at + d * kPageSize, 0, 2);
      QARL_UNROLL
      for (int v = 0; v < kSumVectors; v++) {
        F32 key = load_codes(keys[v] + d * kPageSize);
        QARL_UNROLL
        for (int h = 0; h < Heads; h++) sums[h][v] = fma(splat(queries[h * size + d]), key, sums[h][v]);
      }
    }
    QARL_UNROLL
    for (int v = 0; v < kSumVectors; v++) {
      store(value_scales + positions[v], load(scales[v] + kPageSize));
      QARL_UNROLL
      for (int h = 0; h < Heads; h++) store(scores + h * stride + positions[v], sums[h][v] * load(scales[v]));
    }
  }
}

// Gives the `Vectors` vectors of each head's output that start at dimension `d`. `weights` hold the values' scales.
template <int Heads, int Vectors>
void mix_values(const Int8Pages& shape, const Run* runs, int64_t run_count, const float* weights, int64_t stride,
                const float* totals, int64_t d, bf16* out) {
  constexpr int kPanelBytes = kPanel * kPageSize, kPanels = Vectors / kTileVectors;
  const int64_t first_byte = shape.values_at + d * kPageSize;
  F32 sums[Heads][Vectors];
  QARL_UNROLL
  for (int i = 0; i < Heads * Vectors; i++) sums[i / Vectors][i % Vectors] = F32{};
  for (int64_t run = 0; run < run_count; run++) {
    const int8_t* values = (const int8_t*)runs[run].page + first_byte + runs[run].skipped * kPanel;
    const int8_t* ahead = (const int8_t*)runs[std::min(run + kRunsAhead, run_count - 1)].page + first_byte;
    QARL_UNROLL
    for (int byte = 0; byte < kPanels * kPanelBytes; byte += kCacheLine) __builtin_prefetch(ahead + byte, 0, 2);
    for (int64_t slot = runs[run].skipped; slot < runs[run].count; slot++, weights++, values += kPanel) {
      QARL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        F32 value = load_codes(values + v / kTileVectors * kPanelBytes + v % kTileVectors * kLanes);
        QARL_UNROLL
        for (int h = 0; h < Heads; h++) sums[h][v] = fma(splat(weights[h * stride]), value, sums[h][v]);
      }
    }
  }
  QARL_UNROLL
  for (int h = 0; h < Heads; h++) {
    QARL_UNROLL
    for (int v = 0; v < Vectors; v++) {
      int64_t at = d + v * kLanes, left = shape.head_dim - at;
      if (left >= kLanes) store(out + h * shape.head_dim + at, sums[h][v] / totals[h]);
      else if (left > 0) store(out + h * shape.head_dim + at, sums[h][v] / totals[h], left);
    }
  }
}

template <int Heads>
void attend(const Int8Pages& shape, const bf16* q, Angles angles, float scale, const Run* runs, int64_t run_count,
            bf16* out) {
  thread_local Scratch rotated_scratch, query_scratch, score_scratch;
  const int64_t skipped = runs[0].skipped, length = runs[run_count - 1].position + runs[run_count - 1].count;
  int64_t size = Heads * shape.head_dim, stride = round_up(length, kPageSize) + kPageSize;
  bf16* rotated = rotated_scratch.get<bf16>(size);
  for (int64_t at = 0; at < size; at += shape.head_dim) rotate(q + at, angles, 1.f, shape.head_dim, rotated + at);
  float* queries = query_scratch.get<float>(size);
  copy_widened(rotated, size, queries);

  float *scores = score_scratch.get<float>((Heads + 1) * stride), *value_scales = scores + Heads * stride;
  score_keys<Heads>(shape, queries, runs, run_count, scores, stride, value_scales);
  float totals[Heads];
  for (int h = 0; h < Heads; h++) {
    float* weights = scores + h * stride;
    totals[h] = exponentiate(weights + skipped, length - skipped, scale);
    for (int64_t i = skipped; i < length; i += kLanes) store(weights + i, load(weights + i) * load(value_scales + i));
  }
  for_value_vectors(shape.head_dim, [&](int64_t d, auto vectors) {
    mix_values<Heads, vectors>(shape, runs, run_count, scores + skipped, stride, totals, d, out);
  });
}

}  // namespace
}  // namespace qarl
