// RoPE, the cache write and paged attention: one kernel for decode, prefill and training.
// A token's scores are laid out by position before the softmax, and its values are added in that order,
// so pages and neighbouring tokens cannot change a bit.
#include "attention.h"

#include "bf16_pages.h"
#include "int8_pages.h"
#include "threads.h"

namespace qarl {
namespace {

// As many as leave their sums in registers.
constexpr int kHeadsAtOnce = kTileVectors == 2 ? 3 : 4;

template <class Pages>
void paged_attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim,
                     const float* rope, float scale, const int32_t* layout, const int32_t* tables, int64_t table_width,
                     uint32_t* cache, bf16* out) {
  const Pages shape{head_dim};
  const int64_t width = (heads + 2 * kv_heads) * head_dim, sharing = heads / kv_heads;
  auto page_of = [&](int64_t page, int64_t head) { return cache + (page * kv_heads + head) * shape.head_words; };

  parallel_for(kv_heads * tokens, 3 * head_dim, [&](int64_t i) {
    thread_local Scratch scratch;
    int64_t head = i / tokens, token = i % tokens, position = layout[3 * token], slot = layout[3 * token + 1];
    const bf16* key = qkv + token * width + (heads + head) * head_dim;
    bf16* rotated = scratch.get<bf16>(head_dim);
    rotate(key, rope + position * head_dim, 1.f, head_dim, rotated);
    write_token(shape, rotated, key + kv_heads * head_dim, page_of(slot / kPageSize, head), slot % kPageSize);
  });

  // A group's responses are neighbours here, so their prompt's keys are fetched from memory once.
  parallel_for(kv_heads * tokens, sharing * head_dim * table_width, [&](int64_t i) {
    thread_local Scratch scratch;
    int64_t head = i / tokens, token = i % tokens, length = layout[3 * token] + 1, run_count = 0;
    const int32_t* table = tables + layout[3 * token + 2] * table_width;
    Run* runs = scratch.get<Run>(table_width);
    for (int64_t position = 0; position < length; run_count++) {
      int64_t end = position < table[0] ? std::min<int64_t>(table[0], length) : length;
      runs[run_count] = {page_of(table[1 + run_count], head), position, std::min<int64_t>(kPageSize, end - position)};
      position += runs[run_count].count;
    }
    for (int64_t done = 0, passes = ceil_div(sharing, kHeadsAtOnce); passes; passes--) {
      int64_t at = (head * sharing + done) * head_dim, now = ceil_div(sharing - done, passes);
      done += now;
      with_constant<kHeadsAtOnce>(now, [&](auto count) {
        attend<count>(shape, qkv + token * width + at, rope + (length - 1) * head_dim, scale, runs, run_count, length,
                      out + token * heads * head_dim + at);
      });
    }
  });
}

}  // namespace

int64_t page_words(int64_t head_dim) { return Bf16Pages{head_dim}.head_words; }
int64_t int8_page_words(int64_t head_dim) { return Int8Pages{head_dim}.head_words; }

void attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim, const float* rope,
               float scale, const int32_t* layout, const int32_t* tables, int64_t table_width, uint32_t* cache,
               bf16* out) {
  paged_attention<Bf16Pages>(qkv, tokens, heads, kv_heads, head_dim, rope, scale, layout, tables, table_width, cache, out);
}

void int8_attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim,
                    const float* rope, float scale, const int32_t* layout, const int32_t* tables, int64_t table_width,
                    uint32_t* cache, bf16* out) {
  paged_attention<Int8Pages>(qkv, tokens, heads, kv_heads, head_dim, rope, scale, layout, tables, table_width, cache, out);
}

}  // namespace qarl
