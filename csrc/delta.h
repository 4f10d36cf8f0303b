// What the gated DeltaNet's forward and backward share. src/qarl/kernels/delta.py has the formulas.
#pragma once

#include "threads.h"
#include "vec.h"

namespace qarl::delta {

// As in delta.py.
constexpr float kL2Eps = 1e-6f;
constexpr int64_t kCheckpointTokens = 64;

// As in batch.py.
struct Span {
  int32_t first_row, length, state_from, state_to, of_prompt;
  int64_t end_row() const { return first_row + length; }
};

// A state is stored as strips of neighbouring columns. A strip goes through a run of tokens in the L1 cache, and each
// lane sums its own column, so no sum crosses lanes.
constexpr int kStrip = 2 * kLanes;

struct Strip {
  F32 low, high;
};
QARL_INLINE Strip operator*(Strip a, Strip b) { return {a.low * b.low, a.high * b.high}; }
QARL_INLINE Strip operator*(Strip a, float b) { return {a.low * b, a.high * b}; }
QARL_INLINE Strip operator+(Strip a, Strip b) { return {a.low + b.low, a.high + b.high}; }
QARL_INLINE Strip operator-(Strip a, Strip b) { return {a.low - b.low, a.high - b.high}; }
QARL_INLINE Strip add_product(Strip sum, Strip a, float b) {
  return {fma(a.low, splat(b), sum.low), fma(a.high, splat(b), sum.high)};
}

// With fewer columns than a strip has, the others are zeros.
QARL_INLINE Strip load_strip(const float* from, int64_t columns = kStrip) {
  if (columns >= kStrip) return {load(from), load(from + kLanes)};
  float padded[kStrip] = {};
  std::copy_n(from, columns, padded);
  return {load(padded), load(padded + kLanes)};
}

QARL_INLINE void store_strip(float* to, Strip x, int64_t columns = kStrip) {
  if (columns >= kStrip) return store(to, x.low), store(to + kLanes, x.high);
  float padded[kStrip];
  store(padded, x.low), store(padded + kLanes, x.high);
  std::copy_n(padded, columns, to);
}

struct Heads {
  int64_t key_heads, value_heads, key_dim, value_dim;

  int64_t key_size() const { return key_heads * key_dim; }
  int64_t value_size() const { return value_heads * value_dim; }
  int64_t qkv_size() const { return 2 * key_size() + value_size(); }
  int64_t qkvz_size() const { return qkv_size() + value_size(); }
  int64_t state_size() const { return key_dim * round_up(value_dim, kStrip); }
};

// What one value head reads of one token, among the results of `delta_mix`.
struct Token {
  const float *q, *k, *v;
  float beta, decay;
};

struct HeadInputs {
  HeadInputs(Heads heads, int64_t head, const float* mixed, const float* factors)
      : heads(heads),
        queries(mixed + head / (heads.value_heads / heads.key_heads) * heads.key_dim),
        values(mixed + 2 * heads.key_size() + head * heads.value_dim),
        betas(factors + head) {}

  Token operator[](int64_t row) const {
    const float *q = queries + row * heads.qkv_size(), *beta = betas + 2 * row * heads.value_heads;
    return {q, q + heads.key_size(), values + row * heads.qkv_size(), *beta, beta[heads.value_heads]};
  }

  Heads heads;
  const float *queries, *values, *betas;
};

// Calls f(start, stop) for the parts of a span that lie between checkpoints.
template <class F>
QARL_INLINE void for_blocks(Span span, F f) {
  for (int64_t start = span.first_row, stop; start < span.end_row(); start = stop) {
    stop = std::min(round_up(start + 1, kCheckpointTokens), span.end_row());
    f(start, stop);
  }
}

QARL_INLINE F32 sigmoid(F32 x) { return 1.f / (1.f + exp(-x)); }

QARL_INLINE float sum_of_squares(const float* x, int64_t size) {
  F32 squares{};
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { squares = fma(load(x + i, n), load(x + i, n), squares); });
  return lane_sum(squares);
}

}  // namespace qarl::delta
