// The backward of what comes before and after the gated DeltaNet's recurrence.
#include "activations.h"
#include "delta.h"

namespace qarl {

using namespace delta;

namespace {

QARL_INLINE F32 silu_slope(F32 x, F32 sigmoid) { return sigmoid * fma(x, 1.f - sigmoid, splat(1.f)); }

// Replaces one head of `convolved` by its gradient. That of the head's unit vector is the sum of `copies` rows.
void unit_head_gradient(const float* grad, int64_t copies, int64_t stride, int64_t dim, float length, float* convolved) {
  thread_local Scratch scratch;
  const int64_t padded = round_up(dim, kLanes);
  float *sums = scratch.get<float>(2 * padded), *sigmoids = sums + padded;
  F32 squares{}, along{};
  for_vectors(dim, [&](int64_t i, int n) QARL_LAMBDA {
    F32 sum{}, x = load(convolved + i, n), s = sigmoid(x), activated = x * s;
    for (int64_t copy = 0; copy < copies; copy++) sum += load(grad + copy * stride + i, n);
    store(sums + i, sum), store(sigmoids + i, s);
    squares = fma(activated, activated, squares), along = fma(sum, activated, along);
  });
  float square = lane_sum(squares) + kL2Eps, shared = lane_sum(along) / square, factor = length / std::sqrt(square);
  for_vectors(dim, [&](int64_t i, int n) QARL_LAMBDA {
    F32 x = load(convolved + i, n), s = load(sigmoids + i);
    store(convolved + i, (load(sums + i) - x * s * shared) * factor * silu_slope(x, s), n);
  });
}

}  // namespace

void gated_norm_gradient(const bf16* grad, const float* outputs, const bf16* qkvz, int64_t tokens, int64_t qkvz_size,
                         int64_t heads, int64_t dim, const float* weight, float eps, float* grad_outputs,
                         bf16* grad_qkvz, int64_t blocks, float* grad_weight) {
  parallel_for(blocks, 2 * tokens * heads * dim / blocks, [=](int64_t block) {
    float* total = grad_weight + block * dim;
    std::fill_n(total, dim, 0.f);
    for (int64_t task = tokens * block / blocks * heads; task < tokens * (block + 1) / blocks * heads; task++) {
      const int64_t at = task * dim, at_z = (task / heads + 1) * qkvz_size - (heads - task % heads) * dim;
      float inverse = 1.f / std::sqrt(sum_of_squares(outputs + at, dim) / dim + eps);
      F32 along{};
      for_vectors(dim, [&](int64_t i, int n) QARL_LAMBDA {
        F32 normed = load(outputs + at + i, n) * inverse, gain = load(weight + i, n), g = load(grad + at + i, n);
        F32 z = load(qkvz + at_z + i, n), s = sigmoid(z), gated = g * z * s;
        store(grad_qkvz + at_z + i, g * normed * gain * silu_slope(z, s), n);
        store(total + i, fma(gated, normed, load(total + i, n)), n);
        store(grad_outputs + at + i, gated * gain, n);
        along = fma(gated * gain, normed, along);
      });
      float shared = lane_sum(along) * inverse / dim;
      for_vectors(dim, [&](int64_t i, int n) QARL_LAMBDA {
        store(grad_outputs + at + i, (load(grad_outputs + at + i, n) - load(outputs + at + i, n) * shared) * inverse, n);
      });
    }
  });
}

void delta_activation_gradient(const float* grad_heads, int64_t tokens, int64_t key_heads, int64_t value_heads,
                               int64_t key_dim, int64_t value_dim, float* convolved) {
  const Heads heads{key_heads, value_heads, key_dim, value_dim};
  const int64_t copies = value_heads / key_heads, stride = 2 * key_dim + value_dim;
  const float query_length = 1.f / std::sqrt(float(key_dim));
  parallel_for(tokens, 2 * heads.qkv_size(), [=](int64_t row) {
    const float* grads = grad_heads + row * value_heads * stride;
    float *q = convolved + row * heads.qkv_size(), *k = q + heads.key_size(), *v = k + heads.key_size();
    for (int64_t head = 0; head < key_heads; head++) {
      const float* grad = grads + head * copies * stride;
      unit_head_gradient(grad, copies, stride, key_dim, query_length, q + head * key_dim);
      unit_head_gradient(grad + key_dim, copies, stride, key_dim, 1.f, k + head * key_dim);
    }
    for (int64_t head = 0; head < value_heads; head++) {
      for_vectors(value_dim, [&](int64_t i, int n) QARL_LAMBDA {
        F32 x = load(v + head * value_dim + i, n), grad = load(grads + head * stride + 2 * key_dim + i, n);
        store(v + head * value_dim + i, grad * silu_slope(x, sigmoid(x)), n);
      });
    }
  });
}

void convolution_gradient(const float* grad, const bf16* qkvz, int64_t tokens, int64_t qkvz_size, int64_t width,
                          int64_t conv_size, const float* taps, const int32_t* layout, const int32_t* span_table,
                          const int32_t* followers, bf16* grad_qkvz, int64_t blocks, float* grad_taps) {
  const Span* spans = reinterpret_cast<const Span*>(span_table);
  parallel_for(blocks, tokens * width / blocks, [=](int64_t block) {
    thread_local Scratch scratch;
    float* grad_input = scratch.get<float>(width);
    float* totals = grad_taps + block * conv_size * width;
    std::fill_n(totals, conv_size * width, 0.f);
    for (int64_t row = tokens * block / blocks; row < tokens * (block + 1) / blocks; row++) {
      const int64_t segment = layout[3 * row + 2];
      const bf16* input = qkvz + row * qkvz_size;
      std::fill_n(grad_input, width, 0.f);
      for (int64_t distance = 0; distance < conv_size; distance++) {
        const int64_t tap = (conv_size - 1 - distance) * width;
        auto add_reader = [&](int64_t reader) {
          for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
            F32 g = load(grad + reader * width + i, n);
            store(grad_input + i, fma(g, load(taps + tap + i, n), load(grad_input + i, n)), n);
            store(totals + tap + i, fma(g, load(input + i, n), load(totals + tap + i, n)), n);
          });
        };
        // Past the end of a prompt, each of its responses has a token at this distance, if it is long enough.
        const int64_t past_end = row + distance - spans[segment].end_row();
        if (past_end < 0) add_reader(row + distance);
        for (int64_t other = segment + 1; past_end >= 0 && other <= segment + followers[segment]; other++)
          if (past_end < spans[other].length) add_reader(spans[other].first_row + past_end);
      }
      for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA { store(grad_qkvz + row * qkvz_size + i, load(grad_input + i, n), n); });
    }
  });
}

}  // namespace qarl
