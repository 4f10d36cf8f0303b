// The weight's gradient from int8 inputs, in 8-bit products: `out += gradient.T @ codes`, summed over the tokens.
//
// The codes are multiplied as they are. Their scales are folded into the gradient, which is rounded with a scale for each
// output and each chunk of 32 tokens. The input's gradient keeps 16 bits, since its error would grow from layer to layer.
#pragma once

#include "gradient_tiles.h"
#include "threads.h"

namespace qarl::bytes {

// A word holds four tokens. The tokens are taken a block at a time.
constexpr int kChunkWords = 8, kChunkTokens = 4 * kChunkWords, kBlockChunks = 16, kBlockTokens = kBlockChunks * kChunkTokens;

// The scale keeps a chunk within the limits of outliers.h, so that no sum can overflow. Rounding adds up to a half to each
// code. Every instruction set keeps these limits, so that all give the same bits.
constexpr float kLargestPair = 128 - 1, kLargestSum = 255 - kChunkWords;

// One chunk of a strip of the gradient's outputs.
struct alignas(64) Chunk {
  uint32_t words[kChunkWords][kStripRows];
  uint32_t starts[kStripRows];  // cancel the offset with which the codes are stored
  float scales[kStripRows];
};

// One block of the inputs.
struct Block {
  int64_t tokens, chunks;
  uint32_t* words;  // [panel][word][kTileColumns]
  float* factors;   // what each token's codes stand for

  uint32_t* panel(int64_t column) const { return words + column * (chunks * kChunkWords + 1); }
};

inline Block prepare_inputs(const uint8_t* codes, const bf16* scales, int64_t tokens, int64_t width) {
  thread_local Scratch word_scratch, factor_scratch;
  const int64_t chunks = ceil_div(tokens, kChunkTokens), words = chunks * kChunkWords;
  uint32_t* room = word_scratch.get<uint32_t>(round_up(width, kTileColumns) * (words + 1));
  Block block{tokens, chunks, room, factor_scratch.get<float>(tokens)};
  parallel_for(words, width / 2, [&](int64_t word) {
    const int64_t first = 4 * word, count = std::clamp<int64_t>(tokens - first, 0, 4);
    I32 any_bits[4] = {};
    for_vectors(width, [&](int64_t c, int n) QARL_LAMBDA {
      U32 joined{};
      QARL_UNROLL
      for (int i = 0; i < 4; i++) {
        if (i >= count) break;
        I32 code = widen(read<I8>(codes + (first + i) * width + c, n)) & 0xFF;
        any_bits[i] |= code;
        joined |= (U32)code << 8 * i;
      }
      int64_t within = c % kTileColumns;
      write(block.panel(c - within) + word * kTileColumns + within, joined ^ kByteOffset * 0x01010101u);
    });
    // A row of zeros has the scale 1, which would take the gradient's precision from the other tokens.
    for (int i = 0; i < count; i++) block.factors[first + i] = to_float(scales[first + i]) * (lane_max(any_bits[i]) ? 1.f : 0.f);
  });
  return block;
}

// Rounds a chunk for the vector of outputs that starts at `row`. A narrow sum takes one half of each word.
QARL_INLINE void round_chunk(const F32 (&values)[kChunkTokens], Chunk& chunk, int64_t row) {
  I32 largest_pair{};
  F32 totals[2] = {};
  for (int pair = 0; pair < kChunkTokens / 2; pair++) {
    F32 size = abs(values[2 * pair]) + abs(values[2 * pair + 1]);
    largest_pair = larger_size(largest_pair, size);
    totals[pair % 2] += size;
  }
  F32 scale = scale_within((F32)largest_pair, kLargestPair, max(totals[0], totals[1]), kLargestSum);
  F32 multiplier = 1.f / scale;
  store(chunk.scales + row, scale);

  U32 sums[2] = {};
  for (int word = 0; word < kChunkWords; word++) {
    U32 joined{};
    QARL_UNROLL
    for (int i = 0; i < 4; i++) {
      U32 code = (U32)fma(values[4 * word + i], multiplier, splat(kRounder)) - (U32)splat(kRounder);
      sums[i / 2] += code;
      joined |= (code & 0xFF) << 8 * i;
    }
    write(chunk.words[word] + row, joined);
  }
  U32 low = sums[0] * uint32_t(-kByteOffset), high = sums[1] * uint32_t(-kByteOffset);
  write(chunk.starts + row, kNarrowSums ? (low & 0xFFFF) | high << 16 : low + high);
}

template <class T>
void round_strip(const T* gradient, int64_t stride, int64_t rows, const Block& block, Chunk* strip) {
  for (int64_t first = 0; first < block.tokens; first += kChunkTokens) {
    const int64_t count = std::min<int64_t>(kChunkTokens, block.tokens - first);
    for_vectors(rows, [&](int64_t r, int n) QARL_LAMBDA {
      F32 values[kChunkTokens];
      for (int64_t i = 0; i < count; i++) {
        const T* from = gradient + (first + i) * stride + r;
        __builtin_prefetch(from + kChunkTokens * stride);
        values[i] = load(from, n) * block.factors[first + i];
      }
      std::fill(values + count, values + kChunkTokens, F32{});
      round_chunk(values, strip[first / kChunkTokens], r);
    });
  }
}

// With 32 registers, half a tile has room in them for its totals as well as its sums.
constexpr int kRowsAtOnce = kLanes == 16 ? kTileRows / 2 : kTileRows;

__attribute__((noinline)) inline void multiply_rows(const Chunk* strip, int64_t chunks, int64_t row, const uint32_t* inputs,
                                                    const Target& target) {
  target.prefetch();
  F32 totals[kRowsAtOnce][kVectors];
  QARL_UNROLL
  for (int r = 0; r < kRowsAtOnce; r++) {
    QARL_UNROLL
    for (int v = 0; v < kVectors; v++) totals[r][v] = F32{};
  }
  for (const Chunk* chunk = strip; chunk < strip + chunks; chunk++) {
    ByteSum sums[kRowsAtOnce][kVectors];
    QARL_UNROLL
    for (int r = 0; r < kRowsAtOnce; r++) {
      QARL_UNROLL
      for (int v = 0; v < kVectors; v++) sums[r][v] = (ByteSum)splat(chunk->starts[row + r]);
    }
    _Pragma("GCC unroll 1")
    for (int word = 0; word < kChunkWords; word++, inputs += kTileColumns) {
      U32 codes[kVectors];
      QARL_UNROLL
      for (int v = 0; v < kVectors; v++) codes[v] = read<U32>(inputs + v * kLanes);
      QARL_UNROLL
      for (int r = 0; r < kRowsAtOnce; r++) {
        U32 gradient = splat(chunk->words[word][row + r]);
        QARL_UNROLL
        for (int v = 0; v < kVectors; v++) sums[r][v] = dot_bytes(sums[r][v], gradient, codes[v]);
      }
    }
    QARL_UNROLL
    for (int r = 0; r < kRowsAtOnce; r++) {
      F32 scale = splat(chunk->scales[row + r]);
      QARL_UNROLL
      for (int v = 0; v < kVectors; v++) totals[r][v] = fma(to_float(byte_total(sums[r][v])), scale, totals[r][v]);
    }
  }
  F32 results[kRowsAtOnce][kVectors];
  QARL_UNROLL
  for (int r = 0; r < kRowsAtOnce; r++) {
    QARL_UNROLL
    for (int v = 0; v < kVectors; v++) results[r][v] = totals[r][v];
  }
  for (int r = 0; r < target.rows; r++) target.add_row(r, results[r], 1.f);
}

template <class T>
void add_product(const T* gradient, int64_t stride, int64_t outputs, int64_t tokens, const uint8_t* codes, const bf16* scales,
                 int64_t width, float* out) {
  if (!outputs || !tokens) return;
  const int64_t block_tokens = round_up(ceil_div(tokens, ceil_div(tokens, kBlockTokens)), kChunkTokens);
  for (int64_t token = 0; token < tokens; token += block_tokens) {
    Block block = prepare_inputs(codes + token * width, scales + token, std::min(block_tokens, tokens - token), width);
    parallel_for(ceil_div(outputs, kStripRows), block.tokens * width / 2, [&](int64_t i) {
      thread_local Scratch scratch;
      Chunk* strip = scratch.get<Chunk>(kBlockChunks);
      int64_t first = i * kStripRows, rows = std::min<int64_t>(kStripRows, outputs - first);
      round_strip(gradient + token * stride + first, stride, rows, block, strip);
      for_tiles<kRowsAtOnce>(out + first * width, rows, width, [&](int64_t row, int64_t column, const Target& target) {
        multiply_rows(strip, block.chunks, row, block.panel(column), target);
      });
    });
  }
}

}  // namespace qarl::bytes
