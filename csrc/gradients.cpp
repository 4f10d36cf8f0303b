// The backward of the row-wise kernels, each in one pass. It need not be exact, only the same from run to run.
#include "activations.h"
#include "threads.h"
#include "vec.h"

namespace qarl {

void rms_norm_gradient(const bf16* grad, const float* x, const float* weight, int64_t rows, int64_t width, float eps,
                       float* to_x, int64_t blocks, float* to_weight) {
  parallel_for(blocks, rows * width / blocks, [=](int64_t block) {
    float* total = to_weight + block * width;
    std::fill(total, total + width, 0.f);
    for (int64_t r = rows * block / blocks; r < rows * (block + 1) / blocks; r++) {
      int64_t at = r * width;
      F32 squares{}, along{};
      for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
        F32 value = load(x + at + i, n);
        squares = fma(value, value, squares), along = fma(load(grad + at + i, n) * load(weight + i, n), value, along);
      });
      float inverse = 1.f / std::sqrt(lane_sum(squares) / width + eps), shared = lane_sum(along) * inverse / width;
      for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
        F32 normed = load(x + at + i, n) * inverse, g = load(grad + at + i, n);
        store(to_x + at + i, (g * load(weight + i, n) - normed * shared) * inverse, n);
        store(total + i, fma(g, normed, load(total + i, n)), n);
      });
    }
  });
}

void swiglu_gradient(const bf16* grad, const bf16* gate_up, int64_t rows, int64_t width, int activation, bf16* out) {
  parallel_for(rows, width, [=](int64_t r) {
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      int64_t at = 2 * r * width + i;
      F32 gate = load(gate_up + at, n);
      F32 share = sigmoid(sigmoid_input(activation, gate));
      F32 passed = load(grad + r * width + i, n) * share;
      F32 slope = fma(gate * sigmoid_input_slope(activation, gate), 1.f - share, splat(1.f));
      store(out + at, passed * load(gate_up + at + width, n) * slope, n);
      store(out + at + width, passed * gate, n);
    });
  });
}

void sigmoid_gate_gradient(const bf16* grad, const bf16* x, const bf16* gates, int64_t rows, int64_t width,
                           int64_t gates_per_row, bf16* to_x, bf16* to_gates) {
  parallel_for(rows, width, [=](int64_t r) {
    F32 total{};
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      int64_t at = r * width + i;
      F32 share = sigmoid(load_gates(gates + r * gates_per_row, gates_per_row, i, n));
      F32 passed = load(grad + at, n) * share;
      F32 to_gate = passed * load(x + at, n) * (1.f - share);
      store(to_x + at, passed, n);
      if (gates_per_row == 1) total += to_gate;
      else store(to_gates + at, to_gate, n);
    });
    if (gates_per_row == 1) to_gates[r] = to_bf16(lane_sum(total));
  });
}

}  // namespace qarl
