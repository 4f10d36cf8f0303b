// The gated DeltaNet's forward before and after its recurrence: the convolution, the gates and the norms.
#include "activations.h"
#include "delta.h"

namespace qarl {

using namespace delta;

namespace {

// A decay below e^-40 is taken as zero. It would leave denormal numbers in the state, which are slow.
constexpr float kLeastLogDecay = -40.f;

// max(x, 0) + ln(1 + e^-|x|), where ln(1 + y) = 2 atanh(y / (2 + y)).
QARL_INLINE F32 softplus(F32 x) {
  F32 y = exp(-abs(x)), z = y / (2.f + y), series{};
  QARL_UNROLL
  for (int power = 15; power > 0; power -= 2) series = fma(series, z * z, splat(1.f / power));
  return max(x, F32{}) + 2.f * z * series;
}

void gate(const float* gates, const float* a_log, const float* dt_bias, int64_t heads, float* factors) {
  for_vectors(heads, [&](int64_t i, int n) QARL_LAMBDA {
    F32 log_decay = -exp(load(a_log + i, n)) * softplus(load(gates + heads + i, n) + load(dt_bias + i, n));
    store(factors + i, sigmoid(load(gates + i, n)), n);
    store(factors + heads + i, log_decay < kLeastLogDecay ? F32{} : exp(log_decay), n);
  });
}

// `inputs` has a row for each tap, and null for a row of zeros.
void convolve(const bf16* const* inputs, const float* taps, int64_t conv_size, int64_t width, float* convolved,
              float* activated) {
  for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
    F32 sum{};
    for (int64_t tap = 0; tap < conv_size; tap++)
      sum = fma(inputs[tap] ? load(inputs[tap] + i, n) : F32{}, load(taps + tap * width + i, n), sum);
    if (convolved) store(convolved + i, sum, n);
    store(activated + i, sum / (1.f + exp(-sum)), n);
  });
}

void normalize_queries_and_keys(Heads heads, float* row) {
  for (int64_t head = 0; head < 2 * heads.key_heads; head++) {
    float* x = row + head * heads.key_dim;
    float length = head < heads.key_heads ? 1.f / std::sqrt(float(heads.key_dim)) : 1.f;
    float factor = length / std::sqrt(sum_of_squares(x, heads.key_dim) + kL2Eps);
    for_vectors(heads.key_dim, [&](int64_t i, int n) QARL_LAMBDA { store(x + i, load(x + i, n) * factor, n); });
  }
}

}  // namespace

void delta_mix(const bf16* qkvz, const float* gates, int64_t tokens, int64_t key_heads, int64_t value_heads,
               int64_t key_dim, int64_t value_dim, int64_t conv_size, const float* taps, const float* a_log,
               const float* dt_bias, const int32_t* layout, const int32_t* span_table, int64_t segments, bf16* tails,
               float* mixed, float* factors, float* convolved) {
  const Heads heads{key_heads, value_heads, key_dim, value_dim};
  const Span* spans = reinterpret_cast<const Span*>(span_table);
  const int64_t width = heads.qkv_size(), tail_rows = conv_size - 1;
  // The convolution's input at an index of a span. Those below 0 are in its slot.
  auto input = [=](Span span, int64_t index) -> const bf16* {
    if (index >= 0) return qkvz + (span.first_row + index) * heads.qkvz_size();
    return span.state_from > 0 ? tails + (span.state_from * tail_rows + tail_rows + index) * width : nullptr;
  };

  for_rounds(spans, segments, [&](int of_prompt) {
    parallel_for(tokens, width, [=](int64_t row) {
      Span span = spans[layout[3 * row + 2]];
      if (span.of_prompt != of_prompt) return;
      thread_local Scratch scratch;
      const bf16** inputs = scratch.get<const bf16*>(conv_size);
      for (int64_t tap = 0; tap < conv_size; tap++) inputs[tap] = input(span, row - span.first_row - tail_rows + tap);
      convolve(inputs, taps, conv_size, width, convolved ? convolved + row * width : nullptr, mixed + row * width);
      normalize_queries_and_keys(heads, mixed + row * width);
      gate(gates + 2 * row * value_heads, a_log, dt_bias, value_heads, factors + 2 * row * value_heads);
    });
    parallel_for(segments, width / 4, [=](int64_t segment) {
      Span span = spans[segment];
      if (span.of_prompt != of_prompt || span.state_to <= 0) return;
      // Oldest first, since a tail may move up within its own slot.
      for (int64_t index = 0; index < tail_rows; index++) {
        bf16* to = tails + (span.state_to * tail_rows + index) * width;
        if (const bf16* from = input(span, span.length - tail_rows + index)) std::memmove(to, from, width * sizeof(bf16));
        else std::fill_n(to, width, bf16{});
      }
    });
  });
}

void gated_norm(const float* outputs, const bf16* qkvz, int64_t tokens, int64_t qkvz_size, int64_t heads, int64_t dim,
                const float* weight, float eps, bf16* out) {
  parallel_for(tokens * heads, dim, [=](int64_t task) {
    const float* x = outputs + task * dim;
    const bf16* z = qkvz + (task / heads + 1) * qkvz_size - (heads - task % heads) * dim;
    float inverse = 1.f / std::sqrt(sum_of_squares(x, dim) / dim + eps);
    for_vectors(dim, [&](int64_t i, int n) QARL_LAMBDA {
      F32 gate = load(z + i, n);
      store(out + task * dim + i, load(x + i, n) * inverse * load(weight + i, n) * (gate / (1.f + exp(-gate))), n);
    });
  });
}

}  // namespace qarl
