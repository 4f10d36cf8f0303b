// The bf16 cache: writing a token, and attending to the tokens that are written.
// For each key head, a page holds keys as [pair of dimensions][slot] and values as [slot][pair of dimensions].
#pragma once

#include "attention.h"
#include "threads.h"

namespace qarl {
namespace {

struct Bf16Pages {
  int64_t head_dim;
  int64_t value_words = round_up(head_dim, kPanel) / 2;
  int64_t values_at = kPageSize * head_dim / 2, head_words = values_at + kPageSize * value_words;
};

void write_token(const Bf16Pages& shape, const bf16* key, const bf16* value, uint32_t* page, int64_t slot) {
  const uint32_t* pairs = (const uint32_t*)key;
  for (int64_t pair = 0; pair < shape.head_dim / 2; pair++) page[pair * kPageSize + slot] = pairs[pair];
  uint32_t* words = page + shape.values_at + slot * shape.value_words;
  std::memcpy(words, value, 2 * shape.head_dim);
  std::fill(words + shape.head_dim / 2, words + shape.value_words, 0);
}

// Lanes outside a run land on positions that the next run overwrites or the softmax leaves out.
// Unpacking pairs needs registers, so this has only kTileVectors sums going.
template <int Heads>
void score_keys(const Bf16Pages& shape, const uint32_t* queries, const Run* runs, int64_t run_count, float* scores,
                int64_t stride) {
  constexpr int kPerPage = kPageSize / kLanes, kSteps = 2 / kDepth;
  const int64_t steps = shape.head_dim / kDepth;
  for (int64_t first = 0; first < run_count * kPerPage; first += kTileVectors) {
    const uint32_t *keys[kTileVectors], *next_keys[kTileVectors];
    int64_t positions[kTileVectors];
    F32 sums[Heads][kTileVectors];
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      int64_t vector = std::min(first + v, run_count * kPerPage - 1), slot = vector % kPerPage * kLanes;
      keys[v] = runs[vector / kPerPage].page + slot, positions[v] = runs[vector / kPerPage].position + slot;
      next_keys[v] = runs[std::min((vector + kTileVectors) / kPerPage + 1, run_count - 1)].page;
      QARL_UNROLL
      for (int h = 0; h < Heads; h++) sums[h][v] = F32{};
    }
    for (int64_t pair = 0; pair < shape.head_dim / 2; pair++) {
      QARL_UNROLL
      for (int v = 0; v < kTileVectors; v += kPerPage) __builtin_prefetch(next_keys[v] + pair * kPageSize, 0, 2);
      QARL_UNROLL
      for (int step = 0; step < kSteps; step++) {
        QARL_UNROLL
        for (int v = 0; v < kTileVectors; v++) {
          U32 key = bf16_operand(read<U32>(keys[v] + pair * kPageSize), step);
          QARL_UNROLL
          for (int h = 0; h < Heads; h++) sums[h][v] = dot_floats(sums[h][v], splat(queries[h * steps + pair * kSteps + step]), key);
        }
      }
    }
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      QARL_UNROLL
      for (int h = 0; h < Heads; h++) store(scores + h * stride + positions[v], sums[h][v]);
    }
  }
}

// Gives the `Vectors` vectors of each head's output that start at `word`.
template <int Heads, int Vectors>
void mix_values(const Bf16Pages& shape, const Run* runs, int64_t run_count, const float* weights, int64_t stride,
                const float* totals, int64_t word, bf16* out) {
  F32 sums[Heads][Vectors];
  QARL_UNROLL
  for (int i = 0; i < Heads * Vectors; i++) sums[i / Vectors][i % Vectors] = F32{};
  for (int64_t run = 0; run < run_count; run++) {
    const uint32_t* values = runs[run].page + shape.values_at + word;
    const uint32_t* ahead = runs[std::min(run + kRunsAhead, run_count - 1)].page + shape.values_at + word;
    for (int64_t slot = runs[run].skipped; slot < runs[run].count; slot++, weights++) {
      int64_t at = slot * shape.value_words;
      QARL_UNROLL
      for (int line = 0; line < Vectors / 2 * kLanes; line += kCacheLine / 4) __builtin_prefetch(ahead + at + line, 0, 2);
      QARL_UNROLL
      for (int v = 0; v < Vectors; v++) {
        U32 pairs = read<U32>(values + at + v / 2 * kLanes);
        F32 value = (F32)(v % 2 ? pairs & 0xFFFF0000 : pairs << 16);
        QARL_UNROLL
        for (int h = 0; h < Heads; h++) sums[h][v] = fma(splat(weights[h * stride]), value, sums[h][v]);
      }
    }
  }
  QARL_UNROLL
  for (int h = 0; h < Heads; h++) {
    QARL_UNROLL
    for (int v = 0; v < Vectors; v += 2) {
      int64_t at = word + v / 2 * kLanes, left = shape.head_dim / 2 - at;
      U32 pairs = (U32)round_bf16(sums[h][v] / totals[h]) >> 16 | (U32)round_bf16(sums[h][v + 1] / totals[h]);
      if (left >= kLanes) write(out + h * shape.head_dim + 2 * at, pairs);
      else if (left > 0) write(out + h * shape.head_dim + 2 * at, pairs, left);
    }
  }
}

template <int Heads>
void attend(const Bf16Pages& shape, const bf16* q, Angles angles, float scale, const Run* runs, int64_t run_count,
            bf16* out) {
  thread_local Scratch rotated_scratch, query_scratch, score_scratch;
  const int64_t skipped = runs[0].skipped, length = runs[run_count - 1].position + runs[run_count - 1].count;
  int64_t size = Heads * shape.head_dim, stride = round_up(length, kPageSize) + kPageSize;
  bf16* rotated = rotated_scratch.get<bf16>(size);
  for (int64_t at = 0; at < size; at += shape.head_dim) rotate(q + at, angles, 1.f, shape.head_dim, rotated + at);
  const uint32_t* queries = (const uint32_t*)rotated;
  if constexpr (kDepth == 1) {
    float* widened = query_scratch.get<float>(size + kLanes);
    for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { store(widened + i, load(rotated + i, n)); });
    queries = (const uint32_t*)widened;
  }
  float *scores = score_scratch.get<float>(Heads * stride), totals[Heads];
  score_keys<Heads>(shape, queries, runs, run_count, scores, stride);
  for (int h = 0; h < Heads; h++) totals[h] = exponentiate(scores + h * stride + skipped, length - skipped, scale);
  for_value_vectors(shape.head_dim, [&](int64_t d, auto vectors) {
    mix_values<Heads, vectors>(shape, runs, run_count, scores + skipped, stride, totals, d / 2, out);
  });
}

}  // namespace
}  // namespace qarl
