// Both products of a GEMM's backward, in 16-bit integers. Each is `out += left @ right`: the left is the incoming
// gradient or its transpose, and the right is the codes of the weight or of the input.
//
// The right's rows run along the sum, so their scales are folded into the left, which is then rounded with a scale for
// each of its own rows. Int8 codes are multiplied as they are, and other formats are rounded to 14 bits.
// The sum is taken in blocks, in order, so the result does not depend on the threads.
// The weight's gradient from int8 inputs takes only 8 bits, in byte_gradient.h.
#include "byte_gradient.h"
#include "pair_dot.h"
#include "quantize.h"
#include "threads.h"

namespace qarl {
namespace {

// A block has at most this many terms. Term `i` of its first half is paired with term `i` of its second.
constexpr int64_t kMostTerms = 512, kMostPairs = kMostTerms / 2;
// No sum can overflow: the sizes of a left row's integers add up to at most kLeftTotal, and each meets at most
// kLargestRight. Rounding adds less than 1 to each term.
constexpr int64_t kLargestRight = 8191, kLargestLeft = 32767, kLeftTotal = (1 << 18) - kMostTerms;
static_assert((kLeftTotal + kMostTerms) * kLargestRight <= INT32_MAX);

struct Codes {
  const uint8_t* codes;
  const bf16* scales;  // null for bf16
  int64_t width, group;
  int format;

  Codes from_row(int64_t row) const {
    const bf16* first_scale = scales ? scales + row * (width / group) : nullptr;
    return {codes + row * width * bits_of(format) / 8, first_scale, width, group, format};
  }
};

// One block of the right, ready to multiply.
struct Block {
  int64_t terms, pairs, width;
  uint32_t* words;  // [panel][pair][kTileColumns]
  float* factors;   // what each term's integers stand for

  uint32_t* panel(int64_t column) const { return words + column * (pairs + 1); }
};

QARL_INLINE F32 largest_lane(I32 top) { return (F32)(lane_max(top) - I32{}); }

// The scale of a row of the left, from the largest of its values' sizes and from their total.
QARL_INLINE F32 left_scale(F32 largest, F32 total) {
  return scale_within(largest, kLargestLeft, total, kLeftTotal);
}

struct Rounding {
  float multiplier, factor;
};

// Reads a row of codes. `values * multiplier` rounds to its integers, and `integers * factor` is the row again.
Rounding read_row(const Codes& row, float* values) {
  decode_row(row.codes, row.width, row.format, values);
  bool has_groups = row.group < row.width;
  float row_scale = row.scales && !has_groups ? to_float(row.scales[0]) : 1.f;
  for (int64_t at = 0; has_groups && at < row.width; at += row.group) {
    float scale = to_float(row.scales[at / row.group]);
    for_vectors(row.group, [&](int64_t i, int n) QARL_LAMBDA { store(values + at + i, load(values + at + i, n) * scale, n); });
  }
  I32 top{};
  for_vectors(row.width, [&](int64_t i, int n) QARL_LAMBDA { top = larger_size(top, load(values + i, n)); });
  // A row of zeros has the scale 1, which would take the left's precision from the other rows.
  if (!lane_max(top)) return {0.f, 0.f * row_scale};
  if (row.format == kInt8) return {1.f, row_scale};
  float scale = bounded_below(largest_lane(top) / float(kLargestRight))[0];
  return {1.f / scale, scale * row_scale};
}

Block prepare_right(const Codes& right, int64_t terms) {
  thread_local Scratch word_scratch, factor_scratch;
  const int64_t pairs = ceil_div(terms, 2), padded = round_up(right.width, kTileColumns);
  Block block{terms, pairs, right.width, word_scratch.get<uint32_t>(padded * (pairs + 1)), factor_scratch.get<float>(2 * pairs)};
  parallel_for(pairs, right.width / 2, [&](int64_t pair) {
    thread_local Scratch scratch;
    float *low = scratch.get<float>(2 * padded), *high = low + padded;
    const bool has_second = pairs + pair < terms;
    std::fill(low + right.width, low + padded, 0.f);
    std::fill(high + (has_second ? right.width : 0), high + padded, 0.f);
    Rounding first = read_row(right.from_row(pair), low);
    Rounding second = has_second ? read_row(right.from_row(pairs + pair), high) : Rounding{};
    block.factors[pair] = first.factor;
    block.factors[pairs + pair] = second.factor;
    for (int64_t column = 0; column < padded; column += kTileColumns) {
      uint32_t* words = block.panel(column) + pair * kTileColumns;
      for (int c = 0; c < kTileColumns; c += kLanes)
        write(words + c, round_pair(load(low + column + c), splat(first.multiplier), load(high + column + c), splat(second.multiplier)));
    }
  });
  return block;
}

// Some rows of the left, over one block's terms. Each tile's words lie together.
struct Strip {
  alignas(64) uint32_t words[kStripRows * kMostPairs];
  alignas(64) float scales[kStripRows];
  alignas(64) float values[kMostTerms * kStripRows];  // before they are rounded
};

// The left is the gradient. Words are laid out as [row][pair].
struct Plain {
  static constexpr int64_t kRowStep = kMostPairs, kPairStep = 1;
  static int64_t index(int64_t row, int64_t term, int64_t stride) { return row * stride + term; }

  template <class T>
  static void round(const T* left, int64_t stride, int64_t rows, const Block& block, Strip& strip) {
    float* values = strip.values;
    for (int64_t r = 0; r < rows; r++) {
      I32 top{};
      F32 total{};
      values[block.terms] = 0;
      for_vectors(block.terms, [&](int64_t i, int n) QARL_LAMBDA {
        __builtin_prefetch(left + (r + 2) * stride + i);
        F32 value = load(left + r * stride + i, n) * load(block.factors + i, n);
        top = larger_size(top, value);
        total += abs(value);
        store(values + i, value);
      });
      F32 scale = left_scale(largest_lane(top), splat(lane_sum(total))), multiplier = 1.f / scale;
      strip.scales[r] = scale[0];
      for (int64_t i = 0; i < block.pairs; i += kLanes)
        write(strip.words + r * kRowStep + i, round_pair(load(values + i), multiplier, load(values + block.pairs + i), multiplier));
    }
  }
};

// The left is the gradient's transpose, so a vector's lanes are rows. Words are laid out as [tile][pair][row].
struct Transposed {
  static constexpr int64_t kRowStep = 1, kPairStep = kTileRows;
  static int64_t index(int64_t row, int64_t term, int64_t stride) { return term * stride + row; }

  template <class T>
  static void round(const T* left, int64_t stride, int64_t rows, const Block& block, Strip& strip) {
    constexpr int kStripVectors = kStripRows / kLanes;
    I32 tops[kStripVectors] = {};
    F32 totals[kStripVectors] = {};
    for (int64_t term = 0; term < block.terms; term++) {
      for_vectors(rows, [&](int64_t r, int n) QARL_LAMBDA {
        __builtin_prefetch(left + (term + 16) * stride + r);
        F32 value = load(left + term * stride + r, n) * block.factors[term];
        tops[r / kLanes] = larger_size(tops[r / kLanes], value);
        totals[r / kLanes] += abs(value);
        store(strip.values + term * kStripRows + r, value);
      });
    }
    std::fill(strip.values + block.terms * kStripRows, strip.values + 2 * block.pairs * kStripRows, 0.f);

    F32 multipliers[kStripVectors];
    for (int v = 0; v < kStripVectors; v++) {
      F32 scale = left_scale((F32)tops[v], totals[v]);
      store(strip.scales + v * kLanes, scale);
      multipliers[v] = 1.f / scale;
    }
    for (int64_t pair = 0; pair < block.pairs; pair++) {
      const float *low = strip.values + pair * kStripRows, *high = low + block.pairs * kStripRows;
      uint32_t words[kStripRows];
      for (int v = 0; v < kStripVectors; v++)
        write(words + v * kLanes, round_pair(load(low + v * kLanes), multipliers[v], load(high + v * kLanes), multipliers[v]));
      for (int r = 0; r < kStripRows; r += kTileRows)
        std::memcpy(strip.words + r * kMostPairs + pair * kPairStep, words + r, kTileRows * sizeof(uint32_t));
    }
  }
};

template <class Layout>
__attribute__((noinline)) void multiply_tile(const uint32_t* left, const float* scales, const uint32_t* right, int64_t pairs,
                                             const Target& target) {
  target.prefetch();
  U32 sums[kTileRows][kVectors] = {};
  _Pragma("GCC unroll 2")
  for (int64_t pair = 0; pair < pairs; pair++, left += Layout::kPairStep, right += kTileColumns) {
    U32 codes[kVectors];
    QARL_UNROLL
    for (int v = 0; v < kVectors; v++) codes[v] = read<U32>(right + v * kLanes);
    QARL_UNROLL
    for (int r = 0; r < kTileRows; r++) {
      U32 gradient = splat(left[r * Layout::kRowStep]);
      QARL_UNROLL
      for (int v = 0; v < kVectors; v++) sums[r][v] = dot_pairs(sums[r][v], gradient, codes[v]);
    }
  }
  F32 totals[kTileRows][kVectors];
  QARL_UNROLL
  for (int r = 0; r < kTileRows; r++) {
    QARL_UNROLL
    for (int v = 0; v < kVectors; v++) totals[r][v] = to_float((I32)sums[r][v]);
  }
  for (int r = 0; r < target.rows; r++) target.add_row(r, totals[r], scales[r]);
}

template <class Layout, class T>
void add_product(const T* left, int64_t stride, int64_t rows, int64_t terms, const Codes& right, float* out) {
  if (!rows || !terms) return;
  const int64_t block_terms = ceil_div(terms, ceil_div(terms, kMostTerms));
  for (int64_t term = 0; term < terms; term += block_terms) {
    Block block = prepare_right(right.from_row(term), std::min(block_terms, terms - term));
    parallel_for(ceil_div(rows, kStripRows), block.terms * block.width, [&](int64_t i) {
      thread_local Scratch scratch;
      Strip& strip = *scratch.get<Strip>(1);
      int64_t row = i * kStripRows, count = std::min<int64_t>(kStripRows, rows - row);
      Layout::round(left + Layout::index(row, term, stride), stride, count, block, strip);
      for_tiles<kTileRows>(out + row * block.width, count, block.width, [&](int64_t r, int64_t column, const Target& target) {
        multiply_tile<Layout>(strip.words + r * kMostPairs, strip.scales + r, block.panel(column), block.pairs, target);
      });
    });
  }
}

// Calls f(expert, its first row, its number of rows, its first row of `grad`).
template <class F>
void for_experts(const void* grad, bool is_fp32, int64_t stride, int64_t m, const int32_t* offsets, int64_t experts, F f) {
  for (int64_t e = 0; e < experts; e++) {
    int64_t row = offsets ? offsets[e] : 0, count = offsets ? offsets[e + 1] - row : m;
    if (is_fp32) f(e, row, count, (const float*)grad + row * stride);
    else f(e, row, count, (const bf16*)grad + row * stride);
  }
}

}  // namespace

bool has_pair_dot() { return kHasPairDot; }

void add_input_gradient(const void* grad, bool is_fp32, int64_t stride, int64_t first_output, int64_t m, const int32_t* offsets,
                        int64_t experts, int64_t n, int64_t k, const uint8_t* codes, const bf16* scales, int format,
                        int64_t group, float* out) {
  Codes weight{codes, scales, k, group, format};
  for_experts(grad, is_fp32, stride, m, offsets, experts, [&](int64_t e, int64_t row, int64_t count, auto* left) {
    add_product<Plain>(left + first_output, stride, count, n, weight.from_row(e * n), out + row * k);
  });
}

void add_weight_gradient(const void* grad, bool is_fp32, int64_t stride, int64_t first_output, int64_t m, const int32_t* offsets,
                         int64_t experts, int64_t n, int64_t k, const uint8_t* codes, const bf16* scales, int format,
                         int64_t group, float* out) {
  Codes x{codes, scales, k, group, format};
  for_experts(grad, is_fp32, stride, m, offsets, experts, [&](int64_t e, int64_t row, int64_t count, auto* left) {
    Codes rows = x.from_row(row);
    float* total = out + e * n * k;
    if (format == kInt8) bytes::add_product(left + first_output, stride, n, count, rows.codes, rows.scales, k, total);
    else add_product<Transposed>(left + first_output, stride, n, count, rows, total);
  });
}

}  // namespace qarl
