// What the backward's integer products share: the shape of their tiles, and how they find scales.
#pragma once

#include "vec.h"

namespace qarl {

// A tile's sums stay in registers. A thread takes a strip of the left's rows at a time.
constexpr int kTileRows = 6, kVectors = kLanes == 16 ? 4 : 2, kTileColumns = kVectors * kLanes;
constexpr int kStripRows = 48;

// Where a tile is added. Of a tile at an edge, only the first `rows` and `columns` count.
struct Target {
  float* out;
  int64_t stride, rows, columns;

  QARL_INLINE void prefetch() const {
    for (int r = 0; r < rows; r++)
      for (int c = 0; c < kTileColumns; c += 16) __builtin_prefetch(out + r * stride + c, 1);
  }

  QARL_INLINE void add_row(int r, const F32* totals, float scale) const {
    for_vectors(columns, [&](int64_t c, int n) QARL_LAMBDA {
      float* to = out + r * stride + c;
      store(to, fma(totals[c / kLanes], splat(scale), load(to, n)), n);
    });
  }
};

// Calls f(first row, first column, target) for each tile of a strip's result.
template <int Rows, class F>
void for_tiles(float* out, int64_t rows, int64_t width, F f) {
  for (int64_t column = 0; column < width; column += kTileColumns) {
    int64_t columns = std::min<int64_t>(kTileColumns, width - column);
    for (int64_t r = 0; r < rows; r += Rows)
      f(r, column, Target{out + r * width + column, width, std::min<int64_t>(Rows, rows - r), columns});
  }
}

// Sizes are compared as integers, among which a NaN is the largest. So what is not finite reaches a scale, and the result.
QARL_INLINE I32 larger_size(I32 top, F32 x) { return max(top, (I32)abs(x)); }

// Values are divided by their scale, so it must not be zero.
QARL_INLINE F32 bounded_below(F32 scale) { return (F32)larger_size((I32)abs(scale), splat(0x1p-126f)); }

// The least scale at which no integer passes `most_each`, and their sizes add up to at most `most_together`.
QARL_INLINE F32 scale_within(F32 largest, float most_each, F32 total, float most_together) {
  return bounded_below((F32)larger_size((I32)abs(largest / most_each), total / most_together));
}

}  // namespace qarl
