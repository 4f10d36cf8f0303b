// Kernels in which one worker owns a whole row.
#include "activations.h"
#include "threads.h"
#include "vec.h"

namespace qarl {

void rms_norm(const float* x, const float* weight, int64_t rows, int64_t width, float eps, bf16* out) {
  parallel_for(rows, width / 3, [=](int64_t r) {
    const float* row = x + r * width;
    F32 squares{};
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA { squares = fma(load(row + i, n), load(row + i, n), squares); });
    float inverse = 1.f / std::sqrt(lane_sum(squares) / width + eps);
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      store(out + r * width + i, load(row + i, n) * inverse * load(weight + i, n), n);
    });
  });
}

void swiglu(const bf16* gate_up, int64_t rows, int64_t width, int activation, bf16* out) {
  parallel_for(rows, width, [=](int64_t r) {
    const bf16* row = gate_up + 2 * r * width;
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      F32 gate = load(row + i, n);
      F32 activated = gate / (1.f + exp(-sigmoid_input(activation, gate)));
      store(out + r * width + i, activated * load(row + width + i, n), n);
    });
  });
}

void sigmoid_gate(const bf16* x, const bf16* gates, int64_t rows, int64_t width, int64_t gates_per_row, bf16* out) {
  parallel_for(rows, width, [=](int64_t r) {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      F32 gate = load_gates(gates + r * gates_per_row, gates_per_row, i, n);
      store(out + r * width + i, load(x + r * width + i, n) * sigmoid(gate), n);
    });
  });
}

void scale_columns(const bf16* x, const bf16* factors, int64_t rows, int64_t width, bf16* out) {
  parallel_for(rows, width / 6, [=](int64_t r) {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      store(out + r * width + i, load(x + r * width + i, n) * load(factors + i, n), n);
    });
  });
}

void route(const float* logits, int64_t rows, int64_t experts, int64_t top_k, bool renormalize, int64_t* chosen,
           float* weights) {
  parallel_for(rows, experts * top_k, [=](int64_t r) {
    thread_local Scratch taken_scratch, share_scratch;
    const float* row = logits + r * experts;
    int64_t* picks = chosen + r * top_k;
    bool* taken = taken_scratch.get<bool>(experts);
    std::fill(taken, taken + experts, false);
    for (int64_t slot = 0; slot < top_k; slot++) {
      int64_t best = -1;
      for (int64_t e = 0; e < experts; e++)
        if (!taken[e] && (best < 0 || row[e] > row[best])) best = e;
      picks[slot] = best, taken[best] = true;
    }
    float *shares = share_scratch.get<float>(experts + kLanes), total = 0;
    for_vectors(experts, [&](int64_t i, int n) QARL_LAMBDA { store(shares + i, exp(load(row + i, n) - row[picks[0]])); });
    for (int64_t e = 0; e < experts; e++) total += taken[e] || !renormalize ? shares[e] : 0.f;
    for (int64_t slot = 0; slot < top_k; slot++) weights[r * top_k + slot] = shares[picks[slot]] / total;
  });
}

void combine(const bf16* outputs, const int64_t* places, const float* weights, const float* residual, int64_t rows,
             int64_t top_k, int64_t width, float multiplier, float* out) {
  parallel_for(rows, width * top_k / 6, [=](int64_t r) {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      F32 sum{};
      for (int64_t slot = r * top_k; slot < (r + 1) * top_k; slot++)
        sum = fma(load(outputs + places[slot] * width + i, n), splat(weights[slot]), sum);
      store(out + r * width + i, load(residual + r * width + i, n) + sum * multiplier, n);
    });
  });
}

}  // namespace qarl
