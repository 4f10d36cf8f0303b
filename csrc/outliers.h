// Keeping int8 products exact where they are summed in 16 bits.
//
// A narrow sum takes two codes from each word of a chunk. Whatever the weights, it is exact while the sizes of those
// activation codes add up to at most 255 (255 * 128 < 2^15), and no pair of them adds up to more than 128
// (128 * 255 < 2^15). The few words that break a limit are moved out of the row, and multiplied apart.
#pragma once

#include "dots.h"
#include "threads.h"

namespace qarl {

struct Outlier {
  // `at` is where the weights that it meets lie in a panel.
  uint32_t at, word;
};

// One row's outliers.
struct Outliers {
  Outlier* items;
  int32_t count = 0;
  // What their sum starts from, to cancel the offset with which the weights are stored.
  int32_t start = 0;

  void add(int64_t index, uint32_t word) {
    items[count++] = {uint32_t(index * kPanel), word};
    for (int shift = 0; shift < 32; shift += 8) start -= kByteOffset * int8_t(word >> shift);
  }
};

QARL_INLINE I32 byte_of(U32 words, int index) { return (I32)(words << (24 - 8 * index)) >> 24; }

// Long chunks take fewer instructions, but leave too many outliers unless the codes are small. Calibration makes
// most layers' codes large. Only the speed depends on this answer, so a few rows decide it.
inline bool has_small_codes(const bf16* x, int64_t rows, int64_t width) {
  constexpr float kSmallMeanCode = 10;
  const int64_t samples = std::min<int64_t>(rows, 4);
  float mean_code = 0;
  for (int64_t sample = 0; sample < samples; sample++) {
    const bf16* row = x + sample * rows / samples * width;
    F32 sum{}, top{};
    for_vectors(width, [&](int64_t i, int n) QARL_LAMBDA {
      F32 size = abs(load(row + i, n));
      sum += size;
      top = max(top, size);
    });
    mean_code += largest_code(kInt8) * lane_sum(sum) / lane_max(top) / (width * samples);
  }
  return mean_code < kSmallMeanCode;
}

// Replaces a row's outliers with zeros, and lists them in `room`, which must hold two for each word.
template <int Chunk>
Outliers move_outliers(uint32_t* words, int64_t count, Outlier* room) {
  static_assert(kLanes % Chunk == 0);
  constexpr uint32_t kLargestSum = 255, kLargestPair = 128, kPairTooLarge = 999;
  auto size_of = [](I32 x) QARL_LAMBDA { return x < 0 ? -x : x; };

  // Each word's shares of the two sums, as the halves of one number. Zeros fill the last chunk.
  thread_local Scratch scratch;
  uint32_t* sizes = scratch.get<uint32_t>(count + kLanes);
  for_vectors(count, [&](int64_t i, int n) QARL_LAMBDA {
    U32 x = read<U32>(words + i, n);
    I32 a = byte_of(x, 0), b = byte_of(x, 1), c = byte_of(x, 2), d = byte_of(x, 3);
    I32 low = size_of(a) + size_of(b), high = size_of(c) + size_of(d);
    I32 pair = max(size_of(a + b), size_of(c + d));
    write(sizes + i, (U32)pair > kLargestPair ? splat(kPairTooLarge) : U32(low + (high << 16)));
  });

  Outliers outliers{room};
  for (int64_t first = 0; first < count; first += Chunk) {
    uint32_t both = 0;
    for (int i = 0; i < Chunk; i++) both += sizes[first + i];
    while (std::max(both & 0xFFFF, both >> 16) > kLargestSum) {
      // The word with the largest share of the sum that is too large. Its place rides in the lowest byte.
      int shift = (both & 0xFFFF) > kLargestSum ? 0 : 16;
      uint32_t largest = 0;
      for (int i = 0; i < Chunk; i++) largest = std::max(largest, uint16_t(sizes[first + i] >> shift) * 256u + i);
      int64_t index = first + largest % 256;

      // A pair that is too large is parted: one of its codes goes, and the other may stay.
      uint32_t moved = words[index] & (sizes[index] == kPairTooLarge ? 0x00FF00FF : 0xFFFFFFFF);
      outliers.add(index, moved);
      words[index] -= moved;
      both -= sizes[index];
      sizes[index] = std::abs(int8_t(words[index] >> 8)) | std::abs(int8_t(words[index] >> 24)) << 16;
      both += sizes[index];
    }
  }
  return outliers;
}

// Adds the products of a row's outliers with a panel of weights to the row's totals.
QARL_INLINE void add_outliers(const Outliers& outliers, const uint32_t* panel, I32 (&totals)[kTileVectors]) {
  for (I32& total : totals) total += outliers.start;
  for (int i = 0; i < outliers.count; i++) {
    const Outlier& outlier = outliers.items[i];
    QARL_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      U32 weights = read<U32>(panel + outlier.at + v * kLanes);
      totals[v] += byte_total(dot_bytes(ByteSum{}, splat(outlier.word), weights));
    }
  }
}

}  // namespace qarl
