// What the gated DeltaNet's recurrence and its backward share.
#pragma once

#include "delta.h"

namespace qarl::delta {

// As in delta.py.
constexpr int64_t kCheckpointTokens = 64;

// A state is stored as strips of neighbouring columns. A strip goes through a run of tokens in the L1 cache, and each
// lane sums its own column, so the bits do not depend on the width of a vector.
constexpr int kStrip = 2 * kLanes;

inline int64_t state_size(Heads heads) { return heads.key_dim * round_up(heads.value_dim, kStrip); }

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

}  // namespace qarl::delta
