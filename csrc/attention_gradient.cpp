// The backward of attention and RoPE, in fp32. Scores are computed again, a block of queries at a time.
// A worker owns one segment's key head. What it adds to a shared prompt's keys is summed afterwards, in order.
#include "attention.h"
#include "threads.h"

namespace qarl {
namespace {

constexpr int64_t kQueriesAtOnce = 48;
// Each segment in flight holds a gradient for its whole prompt, so this bounds the memory.
constexpr int64_t kSegmentsAtOnce = 10;

struct Matrix {
  float* data;
  int64_t row_step, column_step = 1;
  float* row(int64_t r) const { return data + r * row_step; }
  Matrix from_row(int64_t r) const { return {row(r), row_step, column_step}; }
  Matrix from_column(int64_t c) const { return {data + c * column_step, row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

template <int Rows, bool Add>
void product_tile(Matrix a, Matrix b, Matrix c, int64_t depth) {
  F32 sums[Rows][kTileVectors];
  QARL_UNROLL
  for (int r = 0; r < Rows; r++) {
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) sums[r][v] = Add ? load(c.row(r) + v * kLanes) : F32{};
  }
  for (int64_t k = 0; k < depth; k++) {
    QARL_UNROLL
    for (int r = 0; r < Rows; r++) {
      F32 value = splat(a.row(r)[k * a.column_step]);
      QARL_UNROLL
      for (int v = 0; v < kTileVectors; v++) sums[r][v] = fma(value, load(b.row(k) + v * kLanes), sums[r][v]);
    }
  }
  QARL_UNROLL
  for (int r = 0; r < Rows; r++) {
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) store(c.row(r) + v * kLanes, sums[r][v]);
  }
}

// c = a b, or c += a b. The rows of b and c are padded to whole panels.
template <bool Add>
void product(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth) {
  for (int64_t column = 0; column < columns; column += kPanel)
    for (int64_t r = 0; r < rows; r += kFloatRows)
      with_constant<kFloatRows>(rows - r, [&](auto count) {
        product_tile<count, Add>({a.row(r), a.row_step, a.column_step}, {b.data + column, b.row_step},
                                 {c.row(r) + column, c.row_step}, depth);
      });
}

Matrix zeros(Scratch& scratch, int64_t rows, int64_t columns) {
  float* data = scratch.get<float>(rows * columns);
  std::fill(data, data + rows * columns, 0.f);
  return {data, columns};
}

// Replaces a key or value with what the int8 cache makes of it.
void round_to_int8(float* row, int64_t size) {
  thread_local Scratch scratch;
  int8_t* codes = scratch.get<int8_t>(size);
  float scale = to_float(quantize_head(row, size, codes));
  for (int64_t d = 0; d < size; d++) row[d] = codes[d] * scale;
}

struct Job {
  const bf16 *grad, *qkv;
  int64_t heads, kv_heads, head_dim;
  Rope rope;
  float scale;
  int64_t window;
  int cache_format;
  bf16* out;
  int64_t width = (heads + 2 * kv_heads) * head_dim, padded = round_up(head_dim, kPanel);
};

struct Span {
  int32_t first, count, prompt_first, seen_before, skipped;
  int64_t length() const { return seen_before + count; }
  int64_t token(int64_t position) const { return position < seen_before ? prompt_first + position : first + position - seen_before; }
  // The position of the first key that any of its queries sees, and how many keys they see together.
  int64_t first_key(int64_t window) const { return window_start(seen_before + skipped, window); }
  int64_t key_count(int64_t window) const { return length() - first_key(window); }
};

// Writes the queries' gradients, and leaves those of every key and value that they see in `to_keys` and `to_values`.
// Keys are numbered from the span's first.
void differentiate(const Job& job, const Span& span, int64_t head, Matrix to_keys, Matrix to_values) {
  thread_local Scratch scratch[10];
  const int64_t size = job.head_dim, sharing = job.heads / job.kv_heads;
  const int64_t first_key = span.first_key(job.window), key_count = span.key_count(job.window);
  const int64_t columns = round_up(key_count, kPanel) + kLanes;
  bf16* rotated = scratch[0].get<bf16>(size);
  float* value = scratch[9].get<float>(size);
  Matrix keys = zeros(scratch[1], key_count, job.padded);
  Matrix keys_across = zeros(scratch[2], size, columns), values_across = zeros(scratch[3], size, columns);
  for (int64_t k = 0; k < key_count; k++) {
    const bf16* key = job.qkv + span.token(first_key + k) * job.width + (job.heads + head) * size;
    rotate(key, job.rope.at(first_key + k), 1.f, size, rotated);
    copy_widened(rotated, size, keys.row(k));
    copy_widened(key + job.kv_heads * size, size, value);
    if (job.cache_format == kInt8) {
      round_to_int8(keys.row(k), size);
      round_to_int8(value, size);
    }
    for (int64_t d = 0; d < size; d++) keys_across.row(d)[k] = keys.row(k)[d], values_across.row(d)[k] = value[d];
  }

  Matrix queries = zeros(scratch[4], kQueriesAtOnce, job.padded), grads = zeros(scratch[5], kQueriesAtOnce, job.padded);
  Matrix to_queries = zeros(scratch[6], kQueriesAtOnce, job.padded);
  Matrix scores{scratch[7].get<float>(kQueriesAtOnce * columns), columns};
  Matrix to_scores{scratch[8].get<float>(kQueriesAtOnce * columns), columns};
  for (int64_t start = span.skipped * sharing; start < span.count * sharing; start += kQueriesAtOnce) {
    int64_t rows = std::min(kQueriesAtOnce, span.count * sharing - start);
    auto position = [&](int64_t r) { return span.seen_before + (start + r) / sharing; };
    auto column = [&](int64_t r) { return (head * sharing + (start + r) % sharing) * size; };
    for (int64_t r = 0; r < rows; r++) {
      int64_t token = span.token(position(r));
      rotate(job.qkv + token * job.width + column(r), job.rope.at(position(r)), 1.f, size, rotated);
      copy_widened(rotated, size, queries.row(r));
      copy_widened(job.grad + token * job.heads * size + column(r), size, grads.row(r));
    }
    // These queries leave out the whole panels of keys that lie before all their windows.
    int64_t left_out = (window_start(position(0), job.window) - first_key) / kPanel * kPanel;
    int64_t origin = first_key + left_out, seen = position(rows - 1) + 1 - origin;
    product<false>(queries, keys_across.from_column(left_out), scores, rows, seen, size);
    product<false>(grads, values_across.from_column(left_out), to_scores, rows, seen, size);
    for (int64_t r = 0; r < rows; r++) {
      int64_t begin = window_start(position(r), job.window) - origin, end = position(r) + 1 - origin;
      through_softmax(scores.row(r), to_scores.row(r), begin, end, seen, job.scale);
    }
    product<false>(to_scores, keys.from_row(left_out), to_queries, rows, size, seen);
    product<true>(to_scores.transposed(), queries, to_keys.from_row(left_out), seen, size, rows);
    product<true>(scores.transposed(), grads, to_values.from_row(left_out), seen, size, rows);
    for (int64_t r = 0; r < rows; r++)
      rotate(to_queries.row(r), job.rope.at(position(r)), -1.f, size, job.out + span.token(position(r)) * job.width + column(r));
  }
}

}  // namespace

void attention_gradient(const bf16* grad, const bf16* qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                        const float* rope, int64_t rotated, float scale, int64_t window, int cache_format,
                        const int32_t* segments, int64_t count, bf16* out) {
  const Job job{grad, qkv, heads, kv_heads, head_dim, {rope, rotated}, scale, window, cache_format, out};
  const Span* spans = reinterpret_cast<const Span*>(segments);
  const int64_t tokens = spans[count - 1].first + spans[count - 1].count, row = 2 * job.padded;
  thread_local Scratch total_scratch, part_scratch;
  Matrix totals = zeros(total_scratch, kv_heads * tokens, row);

  constexpr int64_t kLong = 1 << 20;
  for (int64_t first = 0; first < count; first += kSegmentsAtOnce) {
    const Span* wave = spans + first;
    int64_t size = std::min(kSegmentsAtOnce, count - first), starts[kSegmentsAtOnce + 1] = {};
    for (int64_t s = 0; s < size; s++) starts[s + 1] = starts[s] + wave[s].key_count(window);
    Matrix parts{part_scratch.get<float>(kv_heads * starts[size] * row), row};
    parallel_for(size * kv_heads, kLong, [&](int64_t i) {
      int64_t s = i / kv_heads, head = i % kv_heads;
      float* part = parts.row(head * starts[size] + starts[s]);
      std::fill(part, part + wave[s].key_count(window) * row, 0.f);
      if (wave[s].count) differentiate(job, wave[s], head, {part, row}, {part + job.padded, row});
    });
    parallel_for(kv_heads, kLong, [&](int64_t head) {
      for (int64_t s = 0; s < size; s++)
        for (int64_t k = 0; k < wave[s].key_count(window); k++) {
          float* total = totals.row(head * tokens + wave[s].token(wave[s].first_key(window) + k));
          const float* part = parts.row(head * starts[size] + starts[s] + k);
          for (int64_t at = 0; at < row; at++) total[at] += part[at];
        }
    });
  }
  parallel_for(count * kv_heads, kLong, [&](int64_t i) {
    const Span& span = spans[i / kv_heads];
    for (int64_t head = i % kv_heads, p = span.seen_before + span.skipped; p < span.length(); p++) {
      const float* total = totals.row(head * tokens + span.token(p));
      bf16* key = job.out + span.token(p) * job.width + (job.heads + head) * head_dim;
      rotate(total, job.rope.at(p), -1.f, head_dim, key);
      for_vectors(head_dim, [&](int64_t d, int n) QARL_LAMBDA {
        store(key + kv_heads * head_dim + d, load(total + job.padded + d), n);
      });
    }
  });
}

}  // namespace qarl
