// Grouped GEMM on packed codes. Lanes run along N and threads split M and N.
// K runs in order within one lane, so a row's sum cannot depend on its neighbours.
#include "gemm_rows.h"

namespace qarl {
namespace {

struct Tile {
  int64_t row, column;
  const uint32_t* weights;
  int64_t group_words;
  const bf16* scales;
  // While it computes, each tile fetches its share of the next panel.
  const char* ahead;
  int64_t ahead_step;
};

// Scales one row of a tile, adds the bias and the residual, and stores the first `columns`.
QARL_INLINE void store_row(const Gemm& g, int64_t row, int64_t column, int64_t columns, const F32* totals) {
  F32 scale = (F32)splat(g.rows[row * g.stride + g.scale_at]);
  for_vectors(columns, [&](int64_t i, int n) QARL_LAMBDA {
    int64_t at = row * g.n + column + i;
    F32 y = totals[i / kLanes] * scale;
    if (g.bias) y += load(g.bias + column + i, n);
    if (g.residual) y = load(g.residual + at, n) + y * g.multiplier;
    g.is_fp32 ? store((float*)g.out + at, y, n) : store((bf16*)g.out + at, y, n);
  });
}

// `g` and `t` are restricted so that their fields are not read again after each store.
template <class Total>
void finish(const Gemm& __restrict g, const Tile& __restrict t, int rows, const Total (*totals)[kTileVectors]) {
  for (int r = 0; r < rows; r++) {
    Total sums[kTileVectors];
    F32 values[kTileVectors];
    for (int v = 0; v < kTileVectors; v++) sums[v] = totals[r][v];
    if constexpr (std::is_same_v<Total, I32>) {
      if (kNarrowSums) add_outliers(g.outliers[t.row + r], t.weights, sums);
      for (int v = 0; v < kTileVectors; v++) values[v] = to_float(sums[v]) * load(t.scales + v * kLanes);
    } else {
      for (int v = 0; v < kTileVectors; v++) values[v] = sums[v];
    }
    if (t.column + kPanel <= g.n) store_row(g, t.row + r, t.column, kPanel, values);
    else store_row(g, t.row + r, t.column, g.n - t.column, values);
  }
}

// A tile's rows lie far apart in the output, so the hardware does not foresee these stores.
QARL_INLINE void prefetch_output(const Gemm& g, const Tile& t, int rows) {
  const int64_t size = g.is_fp32 ? 4 : 2;
  for (int r = 0; r < rows; r++) {
    const char* out = (const char*)g.out + ((t.row + r) * g.n + t.column) * size;
    for (int64_t byte = 0; byte < kPanel * size; byte += kCacheLine) __builtin_prefetch(out + byte, 0, 2);
  }
}

template <class Dot, int Rows>
__attribute__((noinline)) void multiply_tile(const Gemm& g, const Tile& t) {
  const int64_t stride = g.stride, ahead_step = t.ahead_step;
  const uint32_t *x = g.rows + t.row * stride, *starts = x + g.starts_at, *w = t.weights;
  const char* ahead = t.ahead;
  prefetch_output(g, t, Rows);
  typename Dot::Total totals[Rows][kTileVectors];
  // `= {}` would compile to a string instruction, which is slow to start.
  QARL_UNROLL
  for (int r = 0; r < Rows; r++) {
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) totals[r][v] = typename Dot::Total{};
  }
  for (int64_t group = 0; group < g.groups; group++) {
    for_chunks<Dot>(t.group_words, [&](int64_t words) QARL_LAMBDA {
      typename Dot::Sum sums[Rows][kTileVectors];
      QARL_UNROLL
      for (int r = 0; r < Rows; r++) {
        QARL_UNROLL
        for (int v = 0; v < kTileVectors; v++) sums[r][v] = (typename Dot::Sum)splat(Dot::kInteger ? starts[r * stride] : 0);
      }
      starts++;
      for_chunk_words<Dot>(words, [&]() QARL_LAMBDA {
        __builtin_prefetch(ahead, 0, 2);
        QARL_UNROLL
        for (int step = 0; step < Dot::kSteps; step++, x++) {
          U32 operands[kTileVectors];
          QARL_UNROLL
          for (int v = 0; v < kTileVectors; v++) operands[v] = Dot::operand(read<U32>(w + v * kLanes), step);
          QARL_UNROLL
          for (int r = 0; r < Rows; r++) {
            U32 activation = splat(x[r * stride]);
            QARL_UNROLL
            for (int v = 0; v < kTileVectors; v++) sums[r][v] = Dot::step(sums[r][v], activation, operands[v]);
          }
        }
        w += kPanel, ahead += ahead_step;
      });
      QARL_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        F32 scale = t.scales ? load(t.scales + group * kPanel + v * kLanes) : splat(1.f);
        QARL_UNROLL
        for (int r = 0; r < Rows; r++) totals[r][v] = Dot::add(totals[r][v], sums[r][v], scale);
      }
      // There is no room for the totals in registers, and GCC wastes moves in trying.
      if constexpr (Dot::kUnrolled) asm volatile("" : "+m"(totals));
    });
  }
  finish(g, t, Rows, totals);
}

template <class Dot>
void multiply_rows(const Gemm& g, Tile t, int64_t count) {
  int64_t tiles = ceil_div(count, Dot::kRows), steps = t.group_words * g.groups;
  t.ahead_step = ceil_div(g.words * kPanel * 4, tiles * steps);
  for (; tiles; tiles--) {
    int64_t rows = ceil_div(count, tiles);
    with_constant<Dot::kRows>(rows, [&](auto constant) { multiply_tile<Dot, constant>(g, t); });
    t.row += rows, count -= rows, t.ahead += t.ahead_step * steps;
  }
}

// Writes a panel's codes as words of bf16, which holds each of them exactly.
template <class Dot>
void decode_panel(const uint32_t* weights, int64_t words, uint32_t* decoded) {
  for (int64_t word = 0; word < words; word++, weights += kPanel) {
    QARL_UNROLL
    for (int step = 0; step < Dot::kSteps; step += Bf16Dot::kSteps, decoded += kPanel) {
      QARL_UNROLL
      for (int c = 0; c < kPanel; c += kLanes) {
        U32 codes = read<U32>(weights + c), operand = Dot::operand(codes, step);
        write(decoded + c, kDepth == 2 ? operand : operand >> 16 | Dot::operand(codes, step + 1));
      }
    }
  }
}

template <class Dot>
void multiply_panel(const Gemm& g, int64_t row, int64_t count, int64_t panel, int64_t column) {
  const uint32_t* weights = g.packed + panel * g.words * kPanel;
  const bf16* scales = g.scales ? g.scales + panel * g.groups * kPanel : nullptr;
  Tile t{row, column, weights, g.group_words, scales, (const char*)(weights + g.words * kPanel), 0};
  if constexpr (!Dot::kInteger && Dot::kSteps > Bf16Dot::kSteps) {
    if (count > 2 * Dot::kRows) {
      constexpr int kGrowth = Dot::kSteps / Bf16Dot::kSteps;
      thread_local Scratch scratch;
      uint32_t* decoded = scratch.get<uint32_t>(g.words * kGrowth * kPanel);
      decode_panel<Dot>(weights, g.words, decoded);
      t.weights = decoded;
      t.group_words *= kGrowth;
      return multiply_rows<Bf16Dot>(g, t, count);
    }
  }
  multiply_rows<Dot>(g, t, count);
}

template <class Dot>
void multiply(Gemm g) {
  g.words = ceil_div(g.k * bits_of(g.format), 32);
  g.groups = g.k / g.group;
  g.group_words = g.words / g.groups;
  g.starts_at = g.words * Dot::kSteps;
  g.scale_at = g.starts_at + g.groups * (Dot::kChunk ? ceil_div(g.group_words, Dot::kChunk) : 1);
  g.stride = round_up(g.scale_at + 1, 16);
  thread_local Scratch row_scratch, outlier_scratch, room_scratch;
  g.rows = row_scratch.get<uint32_t>(g.m * g.stride);
  if (kNarrowSums && g.format == kInt8) {
    g.outliers = outlier_scratch.get<Outliers>(g.m);
    g.outlier_room = room_scratch.get<Outlier>(2 * g.m * g.words);
  }
  parallel_for(g.m, g.k / 2, [&](int64_t r) { prepare_row<Dot>(g, r); });

  // A block of rows stays in the second-level cache while the panels stream past it.
  struct Block { int64_t expert, row, count; };
  std::vector<Block> blocks;
  int64_t most = std::max<int64_t>(64, (256 << 10) / (4 * g.stride));
  for (int64_t e = 0; e < g.experts; e++) {
    int64_t row = g.offsets ? g.offsets[e] : 0, end = g.offsets ? g.offsets[e + 1] : g.m;
    for (int64_t left = ceil_div(end - row, most); left; left--) {
      int64_t count = std::min(end - row, round_up(ceil_div(end - row, left), Dot::kRows));
      if (count) blocks.push_back({e, row, count});
      row += count;
    }
  }
  int64_t panels = ceil_div(g.n, kPanel), cost = (g.m / blocks.size() + 2) * g.k * kPanel / 64;
  parallel_for(blocks.size() * panels, cost, [&](int64_t i) {
    const Block& block = blocks[i / panels];
    multiply_panel<Dot>(g, block.row, block.count, block.expert * panels + i % panels, i % panels * kPanel);
  });
}

void multiply_bytes(const Gemm& g) {
  // Sums of 32 bits need no chunks.
  using LongChunks = ByteDot<kNarrowSums ? 8 : 0>;
  using ShortChunks = ByteDot<kNarrowSums ? 4 : 0>;
  if (kNarrowSums && has_small_codes(g.x, g.m, g.k)) multiply<LongChunks>(g);
  else multiply<ShortChunks>(g);
}

}  // namespace

void gemm(const bf16* x, int64_t m, const int32_t* offsets, const uint32_t* packed, const bf16* scales,
          int64_t experts, int64_t n, int64_t k, int format, int64_t group, int activations, const float* bias,
          const float* residual, float multiplier, void* out, bool is_fp32) {
  if (!m) return;
  Gemm g{x, m, offsets, packed, scales, experts, n, k, format, activations, group, bias, residual, multiplier, out, is_fp32};
  if (format == kBf16) multiply<Bf16Dot>(g);
  else if (format == kFp8) multiply<Fp8Dot>(g);
  else if (format == kInt8) multiply_bytes(g);
  else if (activations == kInt8) multiply<NibbleDot>(g);
  else multiply<Int4Dot>(g);
}

}  // namespace qarl
