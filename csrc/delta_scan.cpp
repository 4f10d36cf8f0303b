// The gated DeltaNet's recurrence.
#include "delta_scan.h"

namespace qarl {

using namespace delta;

namespace {

// Takes the strip at `column` through rows `start` to `stop`, from `before` into `after`, which may be the same.
// `outputs` and `updates` point to the strip's columns in row 0.
void scan_strip(const HeadInputs& inputs, int64_t column, int64_t start, int64_t stop, const float* before, float* after,
                float* outputs, float* updates) {
  const int64_t key_dim = inputs.heads.key_dim, stride = inputs.heads.value_size();
  const int64_t columns = inputs.heads.value_dim - column;
  Strip recalled{};
  const float* first_k = inputs[start].k;
  for (int64_t d = 0; d < key_dim; d++) recalled = add_product(recalled, load_strip(before + d * kStrip), first_k[d]);

  for (int64_t row = start; row < stop; row++) {
    Token token = inputs[row];
    Strip update = (load_strip(token.v + column, columns) - recalled * token.decay) * token.beta, output{};
    // The next token's sum is the same as the one above, so a scan may be cut anywhere.
    const float* next_k = inputs[std::min(row + 1, stop - 1)].k;
    recalled = Strip{};
    for (int64_t d = 0; d < key_dim; d++) {
      Strip state = add_product(load_strip(before + d * kStrip) * token.decay, update, token.k[d]);
      store_strip(after + d * kStrip, state);
      output = add_product(output, state, token.q[d]);
      recalled = add_product(recalled, state, next_k[d]);
    }
    store_strip(outputs + row * stride, output, columns);
    if (updates) store_strip(updates + row * stride, update, columns);
    before = after;
  }
}

}  // namespace

int64_t delta_state_size(int64_t key_dim, int64_t value_dim) { return state_size({1, 1, key_dim, value_dim}); }

void delta_scan(const float* mixed, const float* factors, int64_t tokens, int64_t key_heads, int64_t value_heads,
                int64_t key_dim, int64_t value_dim, const int32_t* span_table, int64_t segments, float* states,
                float* outputs, float* updates, float* checkpoints) {
  const Heads heads{key_heads, value_heads, key_dim, value_dim};
  const Span* spans = reinterpret_cast<const Span*>(span_table);
  const int64_t size = state_size(heads);
  for_rounds(spans, segments, [&](int of_prompt) {
    parallel_for(segments * value_heads, ceil_div(tokens, segments) * size / 8, [=](int64_t task) {
      Span span = spans[task / value_heads];
      if (span.of_prompt != of_prompt) return;
      const int64_t head = task % value_heads;
      const HeadInputs inputs(heads, head, mixed, factors);
      thread_local Scratch scratch;
      float* state = span.state_to > 0 ? states + (span.state_to * value_heads + head) * size : scratch.get<float>(size);
      const float* before = state;
      if (span.state_from > 0) before = states + (span.state_from * value_heads + head) * size;
      else std::fill_n(state, size, 0.f);
      if (!span.length && span.state_to > 0) std::memmove(state, before, size * sizeof(float));

      for_blocks(span, [&](int64_t start, int64_t stop) {
        for (int64_t column = 0; column < value_dim; column += kStrip) {
          int64_t strip = column * key_dim, at = head * value_dim + column;
          scan_strip(inputs, column, start, stop, before + strip, state + strip, outputs + at,
                     updates ? updates + at : nullptr);
        }
        before = state;
        if (checkpoints && stop % kCheckpointTokens == 0)
          std::copy_n(state, size, checkpoints + (start / kCheckpointTokens * value_heads + head) * size);
      });
    });
  });
}

}  // namespace qarl
