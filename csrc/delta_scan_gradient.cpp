// The backward of the gated DeltaNet's recurrence: scans 2 to 4 of src/qarl/kernels/delta_gradient.py.
#include "delta_scan.h"

namespace qarl {

using namespace delta;

namespace {

// A row of `Runs.table`.
struct Run {
  int32_t first_segment, end_segment, first_sum, end_sum;
};

// Calls f(start, stop) as `for_blocks` does, but from the last part to the first.
template <class F>
QARL_INLINE void for_blocks_backward(Span span, F f) {
  for (int64_t stop = span.end_row(), start; stop > span.first_row; stop = start) {
    start = std::max<int64_t>((stop - 1) / kCheckpointTokens * kCheckpointTokens, span.first_row);
    f(start, stop);
  }
}

void add(const float* x, int64_t size, float* total) {
  for (int64_t i = 0; i < size; i++) total[i] += x[i];
}

float total(Strip x) { return lane_sum(x.low + x.high); }

// One value head's part of the buffers that csrc/kernels.h describes.
class HeadBackward {
 public:
  HeadBackward(Heads heads, int64_t head, const float* mixed, const float* factors, const float* outputs,
               const float* grad_outputs, const float* updates, const float* checkpoints, float* grad_heads,
               float* grad_logs)
      : heads_(heads),
        inputs_(heads, head, mixed, factors),
        outputs_(outputs + head * heads.value_dim),
        grad_outputs_(grad_outputs + head * heads.value_dim),
        updates_(updates + head * heads.value_dim),
        checkpoints_(checkpoints + head * state_size(heads)),
        grad_heads_(grad_heads + head * (2 * heads.key_dim + heads.value_dim)),
        grad_logs_(grad_logs + head) {}

  // Takes `grad`, the gradient of the state after the span, to that of the state before it. Null states are zeros.
  void run(Span span, const float* state_before, const float* state_after, float* grad) const {
    thread_local Scratch scratch;
    float* turned = scratch.get<float>(heads_.value_dim * round_up(heads_.key_dim, kStrip));
    transpose(grad, turned);
    for_blocks_backward(span, [&](int64_t start, int64_t stop) {
      const float* state = state_after;
      if (stop % kCheckpointTokens == 0)
        state = checkpoints_ + start / kCheckpointTokens * heads_.value_heads * state_size(heads_);
      for (int64_t column = 0; column < heads_.value_dim; column += kStrip) {
        int64_t strip = column * heads_.key_dim;
        values_and_gates(column, start, stop, state ? state + strip : nullptr, grad + strip);
      }
      for (int64_t d = 0; d < heads_.key_dim; d += kStrip) keys(d, start, stop, turned + d * heads_.value_dim);
    });

    transpose(state_before, turned);
    for_blocks(span, [&](int64_t start, int64_t stop) {
      for (int64_t d = 0; d < heads_.key_dim; d += kStrip) queries_and_keys(d, start, stop, turned + d * heads_.value_dim);
    });
  }

 private:
  // From strips of the value's channels to strips of the key's.
  void transpose(const float* state, float* turned) const {
    const int64_t key_dim = heads_.key_dim, value_dim = heads_.value_dim;
    std::fill_n(turned, value_dim * round_up(key_dim, kStrip), 0.f);
    if (!state) return;
    for (int64_t c = 0; c < value_dim; c++)
      for (int64_t d = 0; d < key_dim; d++)
        turned[(d / kStrip * value_dim + c) * kStrip + d % kStrip] = state[(c / kStrip * key_dim + d) * kStrip + c % kStrip];
  }

  // Scan 2. `state` is the strip after row `stop - 1`. It may be null if `grad` is all zeros.
  void values_and_gates(int64_t column, int64_t start, int64_t stop, const float* state, float* grad) const {
    const int64_t key_dim = heads_.key_dim, columns = heads_.value_dim - column;
    Strip grad_log_decay{};
    for (int64_t d = 0; state && d < key_dim; d++)
      grad_log_decay = grad_log_decay + load_strip(grad + d * kStrip) * load_strip(state + d * kStrip);

    for (int64_t row = stop - 1; row >= start; row--) {
      Token token = inputs_[row];
      int64_t at = row * heads_.value_size() + column;
      Strip grad_output = load_strip(grad_outputs_ + at, columns), grad_update{};
      for (int64_t d = 0; d < key_dim; d++) {
        Strip g = add_product(load_strip(grad + d * kStrip), grad_output, token.q[d]);
        store_strip(grad + d * kStrip, g);
        grad_update = add_product(grad_update, g, token.k[d]);
      }
      Strip grad_value = grad_update * token.beta, grad_recalled = grad_value * -1.f;
      for (int64_t d = 0; d < key_dim; d++)
        store_strip(grad + d * kStrip, add_product(load_strip(grad + d * kStrip), grad_recalled, token.k[d]) * token.decay);
      store_strip(grad_v(row) + column, grad_value, columns);

      Strip output = load_strip(outputs_ + at, columns), value = load_strip(token.v + column, columns);
      grad_log_decay = grad_log_decay + grad_output * output - grad_value * value;
      float* logs = grad_logs_ + 2 * row * heads_.value_heads;
      logs[0] += total(grad_update * load_strip(updates_ + at, columns));
      logs[heads_.value_heads] += total(grad_log_decay);
    }
  }

  // Scan 4, on the key's channels from `d`. It writes its term of the keys' gradient.
  void keys(int64_t d, int64_t start, int64_t stop, float* grad) const {
    const int64_t value_dim = heads_.value_dim, channels = heads_.key_dim - d;
    for (int64_t row = stop - 1; row >= start; row--) {
      Token token = inputs_[row];
      const float *grad_output = grad_outputs_ + row * heads_.value_size(), *grad_value = grad_v(row);
      const float* update = updates_ + row * heads_.value_size();
      Strip q = load_strip(token.q + d, channels), minus_k = load_strip(token.k + d, channels) * -1.f, grad_key{};
      for (int64_t c = 0; c < value_dim; c++) {
        Strip g = add_product(load_strip(grad + c * kStrip), q, grad_output[c]);
        grad_key = add_product(grad_key, g, update[c]);
        store_strip(grad + c * kStrip, add_product(g, minus_k, grad_value[c]) * token.decay);
      }
      store_strip(grad_k(row) + d, grad_key, channels);
    }
  }

  // Scan 3, on the key's channels from `d`. It adds its term to the keys' gradient.
  void queries_and_keys(int64_t d, int64_t start, int64_t stop, float* state) const {
    const int64_t value_dim = heads_.value_dim, channels = heads_.key_dim - d;
    for (int64_t row = start; row < stop; row++) {
      Token token = inputs_[row];
      const float *grad_output = grad_outputs_ + row * heads_.value_size(), *grad_value = grad_v(row);
      const float* update = updates_ + row * heads_.value_size();
      Strip k = load_strip(token.k + d, channels), grad_query{}, through_recall{};
      for (int64_t c = 0; c < value_dim; c++) {
        Strip s = load_strip(state + c * kStrip) * token.decay;
        through_recall = add_product(through_recall, s, grad_value[c]);
        s = add_product(s, k, update[c]);
        grad_query = add_product(grad_query, s, grad_output[c]);
        store_strip(state + c * kStrip, s);
      }
      store_strip(grad_q(row) + d, grad_query, channels);
      store_strip(grad_k(row) + d, load_strip(grad_k(row) + d, channels) - through_recall, channels);
    }
  }

  float* grad_q(int64_t row) const { return grad_heads_ + row * heads_.value_heads * (2 * heads_.key_dim + heads_.value_dim); }
  float* grad_k(int64_t row) const { return grad_q(row) + heads_.key_dim; }
  float* grad_v(int64_t row) const { return grad_k(row) + heads_.key_dim; }

  Heads heads_;
  HeadInputs inputs_;
  const float *outputs_, *grad_outputs_, *updates_, *checkpoints_;
  float *grad_heads_, *grad_logs_;
};

}  // namespace

void delta_scan_gradient(const float* grad_outputs, const float* mixed, const float* factors, int64_t tokens,
                         int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                         const int32_t* span_table, const int32_t* run_table, int64_t response_runs, int64_t runs,
                         const float* states, const float* outputs, const float* updates, const float* checkpoints,
                         float* sums, float* grad_heads, float* grad_logs) {
  const Heads heads{key_heads, value_heads, key_dim, value_dim};
  const Span* spans = reinterpret_cast<const Span*>(span_table);
  const int64_t size = state_size(heads);
  std::fill_n(grad_logs, 2 * tokens * value_heads, 0.f);

  auto scan_run = [=](int64_t index, int64_t head) {
    const Run run = reinterpret_cast<const Run*>(run_table)[index];
    const HeadBackward backward(heads, head, mixed, factors, outputs, grad_outputs, updates, checkpoints, grad_heads, grad_logs);
    auto state_in = [=](int64_t slot) { return slot > 0 ? states + (slot * value_heads + head) * size : nullptr; };
    auto sum_of = [=](int64_t other) { return sums + (other * value_heads + head) * size; };
    thread_local Scratch scratch;
    float* grad = scratch.get<float>(size);
    if (index < response_runs) std::fill_n(sum_of(index), size, 0.f);
    for (int64_t segment = run.first_segment; segment < run.end_segment; segment++) {
      Span span = spans[segment];
      if (!span.length) continue;
      std::fill_n(grad, size, 0.f);
      for (int64_t other = run.first_sum; other < run.end_sum; other++) add(sum_of(other), size, grad);
      backward.run(span, state_in(span.state_from), state_in(span.state_to), grad);
      if (index < response_runs) add(grad, size, sum_of(index));
    }
  };
  for (auto [first, end] : {std::pair<int64_t, int64_t>{0, response_runs}, {response_runs, runs}}) {
    parallel_for((end - first) * value_heads, ceil_div(tokens, runs) * size / 3,
                 [&, first = first](int64_t task) { scan_run(first + task / value_heads, task % value_heads); });
  }
}

}  // namespace qarl
