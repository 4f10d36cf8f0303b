"""Paged attention: one kernel for decode, prefill and training.

Keys are taken in blocks that start at the sequence's position 0, wherever their pages lie. A block that lies wholly
after a query multiplies its sums by exactly 1 and adds exactly 0, so its neighbours in a tile cannot change its bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cache import codes_and_scales
from qarl.kernels.cuda.launch import launch, power_of_two, row_tile, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import int8_codes, int8_scale
from qarl.kernels.cuda.tiling import attention_tile
from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import INT8
from qarl.records import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
_ROWS = 64


def attention(qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
    tokens = len(qkv)
    shape = {"QUERIES": heads.num_heads, "KEYS": heads.num_kv_heads, "SIZE": heads.head_dim}
    queries = qkv.new_empty(tokens, heads.num_heads * heads.head_dim)
    out = torch.empty_like(queries)
    scales = None
    if heads.cache_format is INT8:
        cache, scales = codes_and_scales(cache)

    rows, columns = row_tile(heads.head_dim // 2)
    num_rows = tokens * (heads.num_heads + 2 * heads.num_kv_heads)
    launch(
        _rotate, (tiles(num_rows, rows),), qkv, rope, batch.layout, queries, cache, scales, tokens,
        **shape, ROWS=rows, COLUMNS=columns, num_warps=8,
    )  # fmt: skip

    rows = max(_ROWS, power_of_two(heads.num_heads // heads.num_kv_heads))
    columns = max(16, power_of_two(heads.head_dim))
    launch(
        _attend, (tokens, heads.num_kv_heads), queries, cache, scales, batch.layout, batch.tables, out,
        tokens, batch.tables.shape[1], heads.scale * math.log2(math.e),
        **shape, ROWS=rows, COLUMNS=columns, BLOCK=64 if columns <= 128 else 32, num_warps=4,
        num_stages=attention_tile().stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    qkv, rope, layout, queries, cache, scales, tokens, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. Queries go to `queries`, and keys and values to the cache.

    With `scales`, the cache holds int8 codes.
    """
    HALF: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (QUERIES + 2 * KEYS), row % (QUERIES + 2 * KEYS)
    inside = (token < tokens) & (column < HALF)
    position = tl.load(layout + token * 3, token < tokens, other=0).to(tl.int64)
    slot = tl.load(layout + token * 3 + 1, token < tokens, other=0).to(tl.int64)

    source, angles = qkv + row * SIZE + column, rope + position * SIZE + column
    a, b = widen(tl.load(source, inside, other=0)), widen(tl.load(source + HALF, inside, other=0))
    cos, sin = tl.load(angles, inside, other=0), tl.load(angles + HALF, inside, other=0)
    is_value = head >= QUERIES + KEYS
    first, second = narrow(tl.where(is_value, a, a * cos - b * sin)), narrow(tl.where(is_value, b, b * cos + a * sin))

    query, cached = queries + (token * QUERIES + head) * SIZE, cache + (slot * 2 * KEYS + head - QUERIES) * SIZE
    tl.store(query + column, first, inside & (head < QUERIES))
    tl.store(query + column + HALF, second, inside & (head < QUERIES))
    if scales is not None:
        scale = int8_scale(widen(first), widen(second))
        tl.store(scales + slot * 2 * KEYS + head - QUERIES, narrow(scale), (token < tokens) & (head >= QUERIES))
        first = int8_codes(widen(first), scale)
        second = int8_codes(widen(second), scale)
    tl.store(cached + column, first, inside & (head >= QUERIES))
    tl.store(cached + column + HALF, second, inside & (head >= QUERIES))


@triton.jit(do_not_specialize=["tokens", "table_width"])
def _attend(
    queries, cache, scales, layout, tables, out, tokens, table_width, scale, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A tile is up to SPAN tokens of one segment, with all the query heads that share one key head.

    There is a program for every token, so the grid needs nothing from the device. Only a tile's first token works.
    """
    SHARING: tl.constexpr = QUERIES // KEYS
    SPAN: tl.constexpr = ROWS // SHARING
    leader = tl.program_id(0).to(tl.int64)
    place = layout + leader * 3
    start, segment = tl.load(place), tl.load(place + 2)
    if (start % SPAN != 0) & (tl.load(place - 1, leader > 0, other=-1) == segment):
        return

    key_head = tl.program_id(1).to(tl.int64)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, position = leader + row // SHARING, start + row // SHARING
    in_span = (position // SPAN == start // SPAN) & (token < tokens)
    has_row = tl.load(layout + token * 3 + 2, in_span, other=-1) == segment
    at = (token * QUERIES + key_head * SHARING + row % SHARING) * SIZE + column
    query = tl.load(queries + at, has_row & (column < SIZE), other=0)

    table = tables + segment.to(tl.int64) * table_width
    prompt = tl.load(table)
    gap = (_PAGE - prompt % _PAGE) % _PAGE
    last = tl.max(tl.where(has_row, position, 0))
    top = tl.full((ROWS, 1), float("-inf"), tl.float32)
    mass, total = tl.full((ROWS, 1), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for block in range(0, last + 1, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        # A response starts a new page.
        stored = tl.where(seen < prompt, seen, seen + gap)
        slot = tl.load(table + 1 + stored // _PAGE, seen <= last, other=0).to(tl.int64) * _PAGE + stored % _PAGE
        cached = cache + (slot[:, None] * 2 * KEYS + key_head) * SIZE + column
        written = (seen[:, None] <= last) & (column < SIZE)
        keys, values = tl.load(cached, written, other=0), tl.load(cached + KEYS * SIZE, written, other=0)
        if scales is not None:
            # bf16 holds every int8 code exactly. The scales go onto the scores and the weights.
            keys = narrow(keys.to(tl.float32))
            values = narrow(values.to(tl.float32))
            key_scales_at = scales + slot[None, :] * 2 * KEYS + key_head
            key_scales = widen(tl.load(key_scales_at, seen[None, :] <= last, other=0))
            value_scales = widen(tl.load(key_scales_at + KEYS, seen[None, :] <= last, other=0))

        scores = dot(query, tl.trans(keys), tl.full((ROWS, BLOCK), 0, tl.float32)) * scale
        if scales is not None:
            scores *= key_scales
        scores = tl.where(seen[None, :] <= position, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        fade = tl.where(new_top == top, 1.0, tl.exp2(top - new_top))
        weights = tl.exp2(scores - new_top)
        mass = mass * fade + tl.sum(weights, 1, keep_dims=True)
        if scales is not None:
            weights *= value_scales
        total = dot(narrow(weights), values, total * fade)
        top = new_top
    tl.store(out + at, narrow(total / mass), has_row & (column < SIZE))
