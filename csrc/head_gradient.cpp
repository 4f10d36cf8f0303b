// The LM head's backward on the few entries of each row that matter.
//
// A log-prob's gradient with respect to the scaled logits is `one_hot(token) - probabilities`. Entries of at least a
// threshold are kept. Dropping the others would bias the gradient, since they all have one sign. So they are added up
// as they come, and each one that takes the total past another threshold is kept, with the threshold as its size.
#include "threads.h"
#include "vec.h"

namespace qarl {
namespace {

// Rows of the weight's gradient that one thread takes at a time.
constexpr int64_t kVocabularyBlock = 128;

template <class T>
QARL_INLINE void add_multiple(float* total, const T* row, float factor, int64_t width) {
  for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
    store(total + i, fma(load(row + i, n), splat(factor), load(total + i, n)), n);
  });
}

// Where each lane's total starts, from 0 to 1. It differs from row to row, so that no part of the vocabulary is favoured.
F32 starting_phases(float logit) {
  U32 hash = ((U32)splat(logit) + (U32)lane_numbers()) * 0x9E3779B1u;
  return to_float((I32)(hash >> 8)) * 0x1p-24f;
}

}  // namespace

void thin_softmax_gradient(const float* logits, int64_t rows, int64_t vocabulary, float temperature, const int64_t* tokens,
                           const float* logprobs, float share, int64_t capacity, int32_t* counts, int32_t* columns,
                           float* values) {
  parallel_for(rows, vocabulary, [=](int64_t r) {
    const float* row = logits + r * vocabulary;
    const float chosen = row[tokens[r]], others = -std::expm1(logprobs[r]), inverse = 1.f / temperature;
    // Below this, a log-prob in fp32 no longer tells how much probability the other tokens have.
    const float threshold = share * std::max(others, 0x1p-20f);
    int32_t count = 0;
    auto keep = [&](int64_t column, float value) {
      if (count < capacity) columns[r * capacity + count] = column, values[r * capacity + count] = value;
      count++;
    };

    F32 totals = starting_phases(chosen) * threshold;
    for_vectors(vocabulary, [&](int64_t i, int n) QARL_LAMBDA {
      F32 probabilities = first(exp(fma(load(row + i, n) - chosen, splat(inverse), splat(logprobs[r]))), n, 0.f);
      F32 sums = totals + probabilities;
      bool has_token = tokens[r] >= i && tokens[r] < i + n;
      if (lane_max(sums) < threshold && !has_token) {
        totals = sums;
        return;
      }
      for (int lane = 0; lane < n; lane++) {
        if (i + lane == tokens[r]) keep(i + lane, others);
        else if (probabilities[lane] >= threshold) keep(i + lane, -probabilities[lane]);
        else if (sums[lane] >= threshold) keep(i + lane, -threshold);
      }
      totals = probabilities >= threshold ? totals : sums >= threshold ? sums - threshold : sums;
    });
    counts[r] = count;
  });
}

void sparse_input_gradient(const float* grad, int64_t rows, int64_t capacity, const int32_t* counts, const int32_t* columns,
                           const float* values, const bf16* weight, int64_t width, float* out) {
  parallel_for(rows, 64 * width, [=](int64_t r) {
    float* total = out + r * width;
    std::fill(total, total + width, 0.f);
    for (int64_t at = r * capacity, end = at + counts[r]; at < end; at++) {
      const bf16* ahead = weight + columns[std::min(at + 2, end - 1)] * width;
      for (int64_t i = 0; i < width; i += 32) __builtin_prefetch(ahead + i);
      add_multiple(total, weight + columns[at] * width, values[at] * grad[r], width);
    }
  });
}

void add_sparse_weight_gradient(const float* grad, int64_t rows, int64_t capacity, const int32_t* counts,
                                const int32_t* columns, const float* values, const float* x, int64_t width,
                                int64_t vocabulary, float* out) {
  parallel_for(ceil_div(vocabulary, kVocabularyBlock), rows * width, [=](int64_t block) {
    for (int64_t r = 0; r < rows; r++) {
      const int32_t *begin = columns + r * capacity, *end = begin + counts[r];
      const int32_t* column = std::lower_bound(begin, end, block * kVocabularyBlock);
      for (; column < end && *column < (block + 1) * kVocabularyBlock; column++)
        add_multiple(out + *column * width, x + r * width, values[column - columns] * grad[r], width);
    }
  });
}

}  // namespace qarl
