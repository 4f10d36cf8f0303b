// RoPE, the cache write and paged attention: one kernel for decode, prefill and training.
// A token's scores are laid out by position, from the start of its window, before the softmax. Its values are added in
// that order, so pages and neighbouring tokens cannot change a bit.
#include "attention.h"

#include "bf16_pages.h"
#include "int8_pages.h"
#include "threads.h"

namespace qarl {
namespace {

// As many as leave their sums in registers.
constexpr int kHeadsAtOnce = kTileVectors == 2 ? 3 : 4;

// Lists the runs that hold a sequence's positions from `begin` to `end`, and returns how many there are.
template <class PageOf>
int64_t find_runs(const int32_t* table, int64_t begin, int64_t end, PageOf page_of, Run* runs) {
  const int64_t prompt = table[0];
  // A response starts a new page, so its pages are counted from the end of the prompt.
  const int64_t part_start = begin < prompt ? 0 : prompt;
  const int32_t* pages = table + 1 + ceil_div(part_start, kPageSize) + (begin - part_start) / kPageSize;
  const int64_t origin = begin - (begin - part_start) % kPageSize;
  int64_t count = 0;
  for (int64_t position = origin; position < end; position += runs[count++].count) {
    int64_t part_end = position < prompt ? std::min(prompt, end) : end;
    int64_t skipped = std::max<int64_t>(0, begin - position);
    runs[count] = {page_of(pages[count]), position - origin, skipped, std::min<int64_t>(kPageSize, part_end - position)};
  }
  return count;
}

template <class Pages>
void paged_attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim, Rope rope,
                     float scale, int64_t window, const int32_t* layout, const int32_t* tables, int64_t table_width,
                     uint32_t* cache, bf16* out) {
  const Pages shape{head_dim};
  const int64_t width = (heads + 2 * kv_heads) * head_dim, sharing = heads / kv_heads;
  auto page_of = [&](int64_t page, int64_t head) { return cache + (page * kv_heads + head) * shape.head_words; };

  parallel_for(kv_heads * tokens, 3 * head_dim, [&](int64_t i) {
    thread_local Scratch scratch;
    int64_t head = i / tokens, token = i % tokens, position = layout[3 * token], slot = layout[3 * token + 1];
    const bf16* key = qkv + token * width + (heads + head) * head_dim;
    bf16* rotated = scratch.get<bf16>(head_dim);
    rotate(key, rope.at(position), 1.f, head_dim, rotated);
    write_token(shape, rotated, key + kv_heads * head_dim, page_of(slot / kPageSize, head), slot % kPageSize);
  });

  // A group's responses are neighbours here, so their prompt's keys are fetched from memory once.
  const int64_t pages_seen = std::min(table_width, ceil_div(window, kPageSize));
  parallel_for(kv_heads * tokens, sharing * head_dim * pages_seen, [&](int64_t i) {
    thread_local Scratch scratch;
    int64_t head = i / tokens, token = i % tokens, position = layout[3 * token];
    const int32_t* table = tables + layout[3 * token + 2] * table_width;
    Run* runs = scratch.get<Run>(table_width);
    auto page_of_head = [&](int64_t page) { return page_of(page, head); };
    int64_t run_count = find_runs(table, window_start(position, window), position + 1, page_of_head, runs);
    for (int64_t done = 0, passes = ceil_div(sharing, kHeadsAtOnce); passes; passes--) {
      int64_t at = (head * sharing + done) * head_dim, now = ceil_div(sharing - done, passes);
      done += now;
      with_constant<kHeadsAtOnce>(now, [&](auto count) {
        attend<count>(shape, qkv + token * width + at, rope.at(position), scale, runs, run_count,
                      out + token * heads * head_dim + at);
      });
    }
  });
}

}  // namespace

int64_t page_words(int64_t head_dim, int cache_format) {
  return cache_format == kInt8 ? Int8Pages{head_dim}.head_words : Bf16Pages{head_dim}.head_words;
}

void attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim, const float* rope,
               int64_t rotated, float scale, int64_t window, const int32_t* layout, const int32_t* tables,
               int64_t table_width, int cache_format, uint32_t* cache, bf16* out) {
  auto kernel = cache_format == kInt8 ? paged_attention<Int8Pages> : paged_attention<Bf16Pages>;
  kernel(qkv, tokens, heads, kv_heads, head_dim, {rope, rotated}, scale, window, layout, tables, table_width, cache, out);
}

}  // namespace qarl
