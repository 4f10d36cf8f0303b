// The activations of a gated MLP. Each is x * sigmoid(z), and they differ only in how z follows from x.
#pragma once

#include "vec.h"

namespace qarl {

// For GELU, z = x * (kGeluLinear + kGeluCubic * x^2). src/qarl/kernels/activations.py derives them.
constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = kGeluLinear * 0.044715f;

QARL_INLINE F32 sigmoid(F32 z) { return 1.f / (1.f + exp(-z)); }

QARL_INLINE F32 sigmoid_input(int activation, F32 x) {
  return activation == kGeluTanh ? x * (kGeluLinear + kGeluCubic * (x * x)) : x;
}

// The derivative of `sigmoid_input`.
QARL_INLINE F32 sigmoid_input_slope(int activation, F32 x) {
  return activation == kGeluTanh ? kGeluLinear + 3 * kGeluCubic * (x * x) : splat(1.f);
}

// The gates of `count` values from `column` on. A row has a gate for each value, or one for all.
QARL_INLINE F32 load_gates(const bf16* row, int64_t gates_per_row, int64_t column, int count) {
  return gates_per_row == 1 ? splat(to_float(row[0])) : load(row + column, count);
}

}  // namespace qarl
