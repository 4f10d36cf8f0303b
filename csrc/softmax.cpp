#include "softmax.h"

#include "vec.h"

namespace qarl {

float exponentiate(float* scores, int64_t length, float scale) {
  F32 tops = splat(-INFINITY), sum{};
  for_vectors(length, [&](int64_t i, int n) QARL_LAMBDA { tops = max(tops, first(load(scores + i), n, -INFINITY)); });
  float top = lane_max(tops);
  for_vectors(length, [&](int64_t i, int n) QARL_LAMBDA {
    F32 weight = first(exp((load(scores + i) - top) * scale), n, 0.f);
    store(scores + i, weight);
    sum += weight;
  });
  return lane_sum(sum);
}

void through_softmax(float* scores, float* grads, int64_t begin, int64_t end, int64_t length, float scale) {
  float *seen_scores = scores + begin, *seen_grads = grads + begin;
  float inverse = 1.f / exponentiate(seen_scores, end - begin, scale);
  F32 along{};
  for_vectors(end - begin, [&](int64_t i, int n) QARL_LAMBDA {
    along = fma(load(seen_scores + i), first(load(seen_grads + i), n, 0.f), along);
  });
  float shared = lane_sum(along) * inverse;
  for_vectors(end - begin, [&](int64_t i, int) QARL_LAMBDA {
    F32 probability = load(seen_scores + i) * inverse;
    store(seen_scores + i, probability);
    store(seen_grads + i, probability * (load(seen_grads + i) - shared) * scale);
  });
  for (float* row : {scores, grads}) {
    std::fill(row, row + begin, 0.f);
    std::fill(row + end, row + length, 0.f);
  }
}

}  // namespace qarl
