// What the gated DeltaNet's forward and backward share. src/qarl/kernels/delta.py has the formulas.
#pragma once

#include "threads.h"
#include "vec.h"

namespace qarl::delta {

// As in delta.py.
constexpr float kL2Eps = 1e-6f;

// As in batch.py.
struct Span {
  int32_t first_row, length, state_from, state_to, of_prompt;
  int64_t end_row() const { return first_row + length; }
};

// Calls f(of_prompt) for the prompts and then for the responses, if the batch has any.
template <class F>
void for_rounds(const Span* spans, int64_t count, F f) {
  for (int of_prompt : {1, 0})
    if (std::any_of(spans, spans + count, [=](Span span) { return span.of_prompt == of_prompt; })) f(of_prompt);
}

struct Heads {
  int64_t key_heads, value_heads, key_dim, value_dim;

  int64_t key_size() const { return key_heads * key_dim; }
  int64_t value_size() const { return value_heads * value_dim; }
  int64_t qkv_size() const { return 2 * key_size() + value_size(); }
  int64_t qkvz_size() const { return qkv_size() + value_size(); }
};

QARL_INLINE float sum_of_squares(const float* x, int64_t size) {
  F32 squares{};
  for_vectors(size, [&](int64_t i, int n) QARL_LAMBDA { squares = fma(load(x + i, n), load(x + i, n), squares); });
  return lane_sum(squares);
}

}  // namespace qarl::delta
