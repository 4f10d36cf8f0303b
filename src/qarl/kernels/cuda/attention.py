"""Paged attention: one kernel for decode, prefill and training.

Each output has one order of sums, which the token's position sets. A sequence is cut into splits at fixed positions,
wherever its pages lie, and a split into blocks. A split's softmax runs over its blocks in order, and the splits are
merged in order. Either one program does all that for a tile of queries or, to fill the card while decoding, splits have
programs of their own and a second kernel merges them.

Keys that lie after a query, or before its window, multiply its sums by exactly 1 and add exactly 0. So its neighbours
change none of its bits, and blocks that no query of a tile sees are skipped.

Tiles are computed transposed, as in the GEMM: keys and values are the left operand, widened in registers if they are
int8, and the few queries of a decode step are the narrow right one.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cache import codes_and_scales
from qarl.kernels.cuda import tiling
from qarl.kernels.cuda.launch import launch, power_of_two, row_tile, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import int8_codes, int8_scale
from qarl.kernels.cuda.rotary import channel_pairs, rotate
from qarl.kernels.cuda.widening import BF16_UNIT, side_by_side, widen_byte
from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import INT8
from qarl.records import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
# Below every score. It is finite so that a split with no keys for a query gives zeros, and not NaN.
_LOWEST = tl.constexpr(-3e38)
# A split's weights are summed in whole parts of this, since whole numbers add exactly in any order. Each is at most 1,
# so int32 holds the sum of a split of under 1,024 keys.
_PARTS = tl.constexpr(2.0**21)
# Spreading stops at about this many programs. Then each takes several splits.
_ENOUGH_PROGRAMS = 4096


def attention(qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
    tokens = len(qkv)
    queries = qkv.new_empty(tokens, heads.num_heads * heads.head_dim)
    scales = None
    if heads.cache_format is INT8:
        cache, scales = codes_and_scales(cache)

    rows, columns = row_tile(heads.head_dim // 2)
    num_rows = tokens * (heads.num_heads + 2 * heads.num_kv_heads)
    launch(
        _rotate, (tiles(num_rows, rows),), qkv, rope, batch.layout, queries, cache, scales, tokens,
        QUERIES=heads.num_heads, KEYS=heads.num_kv_heads, SIZE=heads.head_dim, ROTATED=heads.rotated_size, ROWS=rows,
        COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return _attend_to_cache(queries, batch, cache, scales, heads)


def _attend_to_cache(
    queries: Tensor, batch: TokenBatch, cache: Tensor, scales: Tensor | None, heads: AttentionHeads
) -> Tensor:
    """Grids depend on the batch's shapes and never on its values, so a CUDA graph can replay them."""
    tokens = len(queries)
    segments, table_width = batch.tables.shape
    splits = tiles((table_width - 1) * PAGE_SIZE, tiling.ATTENTION_SPLIT)
    if heads.window is not None:
        # The most splits that one token's window can touch.
        splits = min(splits, 1 + tiles(heads.window - 1, tiling.ATTENTION_SPLIT))
    tile = tiling.attention_tile(tokens, segments, splits, heads.head_dim)
    sharing = heads.num_heads // heads.num_kv_heads
    rows = max(tile.rows, power_of_two(sharing))
    columns = max(32, power_of_two(heads.head_dim))
    if scales is not None:
        # The kernel reads int8 codes in pairs.
        cache = cache.view(torch.int16)

    out = torch.empty_like(queries)
    totals = tops = masses = None
    if tile.spread:
        totals = queries.new_empty(tokens, heads.num_heads, splits, heads.head_dim, dtype=torch.float32)
        tops = totals.new_empty(tokens, heads.num_heads, splits)
        masses = torch.empty_like(tops)
        programs = tokens * heads.num_kv_heads
        grid = (programs, min(splits, tiles(_ENOUGH_PROGRAMS, programs)))
    else:
        query_tiles = tiles(tokens, rows // sharing) + segments - 1
        grid = (query_tiles * heads.num_kv_heads, 1)

    shape = {
        "QUERIES": heads.num_heads,
        "SIZE": heads.head_dim,
        "WINDOW": heads.window,
        "SPLIT": tiling.ATTENTION_SPLIT,
        "COLUMNS": columns,
    }
    launch(
        _attend, grid, queries, cache, scales, batch.layout, batch.tables, totals, tops, masses, out, tokens,
        table_width, splits, heads.scale * math.log2(math.e), **shape, KEYS=heads.num_kv_heads, ROWS=rows,
        BLOCK=64 if columns <= 128 else 32, SPREAD=tile.spread, num_warps=4, num_stages=tile.stages,
        maxnreg=tile.registers,
    )  # fmt: skip
    if tile.spread:
        grid = (tokens, heads.num_heads)
        launch(_merge_splits, grid, totals, tops, masses, batch.layout, out, splits, **shape, num_warps=1)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    qkv, rope, layout, queries, cache, scales, tokens, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr,
    ROTATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. Queries go to `queries`, and keys and values to the cache.

    With `scales`, the cache holds int8 codes.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (QUERIES + 2 * KEYS), row % (QUERIES + 2 * KEYS)
    inside = (token < tokens) & (column < SIZE // 2)
    position = tl.load(layout + token * 3, token < tokens, other=0).to(tl.int64)
    slot = tl.load(layout + token * 3 + 1, token < tokens, other=0).to(tl.int64)

    first_channel, second_channel = channel_pairs(column, SIZE, ROTATED)
    first = widen(tl.load(qkv + row * SIZE + first_channel, inside, other=0))
    second = widen(tl.load(qkv + row * SIZE + second_channel, inside, other=0))
    first, second = rotate(first, second, rope, position, column, head >= QUERIES + KEYS, ROTATED)
    first, second = narrow(first), narrow(second)

    query, cached = queries + (token * QUERIES + head) * SIZE, cache + (slot * 2 * KEYS + head - QUERIES) * SIZE
    tl.store(query + first_channel, first, inside & (head < QUERIES))
    tl.store(query + second_channel, second, inside & (head < QUERIES))
    if scales is not None:
        scale = int8_scale(widen(first), widen(second))
        tl.store(scales + slot * 2 * KEYS + head - QUERIES, narrow(scale), (token < tokens) & (head >= QUERIES))
        first = int8_codes(widen(first), scale)
        second = int8_codes(widen(second), scale)
    tl.store(cached + first_channel, first, inside & (head >= QUERIES))
    tl.store(cached + second_channel, second, inside & (head >= QUERIES))


@triton.jit(do_not_specialize=["tokens", "table_width", "splits"])
def _attend(
    queries, cache, scales, layout, tables, totals, tops, masses, out, tokens, table_width, splits, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, SPLIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, SPREAD: tl.constexpr,
):  # fmt: skip
    """A tile is up to SPAN tokens of one segment, with all the query heads that share one key head."""
    SHARING: tl.constexpr = QUERIES // KEYS
    SPAN: tl.constexpr = 1 if SPREAD else ROWS // SHARING
    key_head = (tl.program_id(0) % KEYS).to(tl.int64)
    # Later tokens have more keys, so they start first.
    tile = ((tl.num_programs(0) - 1 - tl.program_id(0)) // KEYS).to(tl.int64)
    leader = tile if SPREAD else _first_token(layout, tokens, tile, SPAN)
    segment = tl.load(layout + leader * 3 + 2).to(tl.int64)
    if not SPREAD and leader // SPAN + segment != tile:
        return

    row = tl.arange(0, ROWS)[None, :]
    token = leader + row // SHARING
    in_span = (token // SPAN == leader // SPAN) & (token < tokens)
    has_row = tl.load(layout + token * 3 + 2, in_span, other=-1) == segment
    leader_position = tl.load(layout + leader * 3)
    position = leader_position + row // SHARING
    first = _window_start(leader_position, WINDOW)
    last = tl.max(tl.where(has_row, position, 0))
    if WINDOW is not None:
        # Spare rows stand in for the last token. Otherwise they might see no key, and divide by zero.
        position = tl.minimum(position, last)

    channel = tl.arange(0, COLUMNS)[:, None]
    if scales is not None:
        # Widening puts the even channels before the odd ones.
        channel = channel % (COLUMNS // 2) * 2 + channel // (COLUMNS // 2)
    head = token * QUERIES + key_head * SHARING + row % SHARING
    inside = has_row & (channel < SIZE)
    query = tl.load(queries + head * SIZE + channel, inside, other=0)
    table = tables + segment * table_width

    top, mass, total = _nothing_seen((1, ROWS), (COLUMNS, ROWS))
    for split in range(first // SPLIT + tl.program_id(1), last // SPLIT + 1, tl.num_programs(1)):
        start = (tl.cast(split, tl.int64) * SPLIT).to(tl.int32)
        end = tl.minimum(start + SPLIT, last + 1)
        if WINDOW is not None:
            start = tl.maximum(start, first)
        split_top, split_mass, split_total = _attend_split(
            query, position, cache, scales, table, key_head, start, end, scale, KEYS, SIZE, WINDOW, BLOCK
        )
        if SPREAD:
            at = head * splits + (split - first // SPLIT)
            tl.store(tops + at, split_top, has_row)
            tl.store(masses + at, split_mass, has_row)
            tl.store(totals + at * SIZE + channel, split_total, inside)
        else:
            top, mass, total = _merge(top, mass, total, split_top, split_mass, split_total)
    if not SPREAD:
        tl.store(out + head * SIZE + channel, narrow(total / mass), inside)


@triton.jit
def _attend_split(
    query, position, cache, scales, table, key_head, start, end, scale, KEYS: tl.constexpr, SIZE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Over the keys from `start` to `end`: each query's top score, its weights' sum and its weighted sum of values."""
    COLUMNS: tl.constexpr = query.shape[0]
    ROWS: tl.constexpr = query.shape[1]
    PER_LOAD: tl.constexpr = 1 if scales is None else 2
    WIDTH: tl.constexpr = SIZE // PER_LOAD
    column = tl.arange(0, COLUMNS // PER_LOAD)
    has_column = column < WIDTH
    prompt = tl.load(table)
    # Blocks lie at fixed positions too, wherever a window starts.
    first_block = start if WINDOW is None else start - start % BLOCK
    seen = first_block + tl.arange(0, BLOCK)
    if scales is not None:
        next_scales = _load_scales(scales, table, prompt, key_head, seen, start, end, KEYS, WINDOW)

    top, masses, total = _nothing_seen((BLOCK, ROWS), (COLUMNS // PER_LOAD, ROWS))
    # An int8 cache's even channels are summed in `total`, and its odd ones here.
    odd_total = total
    for block in range(first_block, end, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        is_read = _is_between(seen, start, end, WINDOW)
        key_at = _find_keys(table, prompt, key_head, seen, is_read, KEYS)
        keys_at = key_at[:, None] * WIDTH + column[None, :]
        values_at = (key_at[None, :] + KEYS) * WIDTH + column[:, None]
        keys = tl.load(cache + keys_at, is_read[:, None] & has_column[None, :], other=0)
        values = tl.load(cache + values_at, is_read[None, :] & has_column[:, None], other=0)
        multiplier = scale
        if scales is not None:
            # bf16 holds every code exactly. The scales go onto the scores and the weights.
            keys = side_by_side(widen_byte(keys, 0), widen_byte(keys, 1))
            multiplier = scale * BF16_UNIT * widen(next_scales[0])
            value_scale = BF16_UNIT * widen(next_scales[1])
            # Triton loads keys and values ahead, but not anything as small as these.
            next_scales = _load_scales(scales, table, prompt, key_head, seen + BLOCK, start, end, KEYS, WINDOW)

        scores = dot(keys, query, tl.full((BLOCK, ROWS), 0, tl.float32)) * multiplier
        is_visible = seen[:, None] <= position
        if WINDOW is not None:
            is_visible &= seen[:, None] > position - WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top)
        masses = tl.fma(masses, fade, weights)
        top = new_top
        if scales is None:
            total = dot(values, narrow(weights), total * fade)
        else:
            weights = narrow(weights * value_scale)
            total = dot(widen_byte(values, 0), weights, total * fade)
            odd_total = dot(widen_byte(values, 1), weights, odd_total * fade)
    if scales is not None:
        total = tl.trans(side_by_side(tl.trans(total), tl.trans(odd_total)))
    parts = tl.sum((masses * _PARTS).to(tl.int32), 0, keep_dims=True)
    return top, parts.to(tl.float32) * (1 / _PARTS), total


@triton.jit
def _window_start(position, WINDOW: tl.constexpr):
    """The first position whose key a token sees."""
    return 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit
def _is_between(position, start, end, WINDOW: tl.constexpr):
    """Only with a window can a block begin before `start`."""
    return position < end if WINDOW is None else (position >= start) & (position < end)


@triton.jit
def _find_keys(table, prompt, key_head, position, is_read, KEYS: tl.constexpr):
    """The cache's row for the key at each position that is read. Its value lies KEYS rows further."""
    # A response starts a new page.
    gap = (_PAGE - prompt % _PAGE) % _PAGE
    stored = tl.where(position < prompt, position, position + gap).to(tl.uint32)
    page = tl.load(table + 1 + stored // _PAGE, is_read, other=0)
    return (page.to(tl.int64) * _PAGE + stored % _PAGE) * (2 * KEYS) + key_head


@triton.jit
def _load_scales(scales, table, prompt, key_head, position, start, end, KEYS: tl.constexpr, WINDOW: tl.constexpr):
    """A column of the keys' scales, and one of the values'."""
    position = position[:, None]
    is_read = _is_between(position, start, end, WINDOW)
    at = scales + _find_keys(table, prompt, key_head, position, is_read, KEYS)
    return tl.load(at, is_read, other=0), tl.load(at + KEYS, is_read, other=0)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    totals, tops, masses, layout, out, splits, QUERIES: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    SPLIT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program has one head of one token. Splits are numbered from the first that the token sees."""
    token = tl.program_id(0).to(tl.int64)
    head = token * QUERIES + tl.program_id(1)
    channel = tl.arange(0, COLUMNS)[:, None]
    top, mass, total = _nothing_seen((1, 1), (COLUMNS, 1))
    position = tl.load(layout + token * 3)
    num_splits = position // SPLIT + 1 - _window_start(position, WINDOW) // SPLIT
    for split in tl.range(num_splits, loop_unroll_factor=4):
        at = head * splits + split
        split_total = tl.load(totals + at * SIZE + channel, channel < SIZE, other=0)
        top, mass, total = _merge(top, mass, total, tl.load(tops + at), tl.load(masses + at), split_total)
    tl.store(out + head * SIZE + channel, narrow(total / mass), channel < SIZE)


@triton.jit
def _nothing_seen(MASS: tl.constexpr, TOTAL: tl.constexpr):
    """The top scores, the mass and the total before any key, in these shapes."""
    top = tl.full((1, TOTAL[1]), _LOWEST, tl.float32)
    return top, tl.full(MASS, 0, tl.float32), tl.full(TOTAL, 0, tl.float32)


@triton.jit
def _merge(top, mass, total, split_top, split_mass, split_total):
    """The softmax so far, joined with the next split's."""
    new_top = tl.maximum(top, split_top)
    fade = tl.exp2(top - new_top)
    share = tl.exp2(split_top - new_top)
    return new_top, mass * fade + split_mass * share, total * fade + split_total * share


@triton.jit
def _first_token(layout, tokens, tile, SPAN: tl.constexpr):
    """A token's tile is `token // SPAN + segment`, which never falls, so bisection finds where a tile starts.

    Some numbers are skipped. For those, this gives a token of another tile.
    """
    low = tl.full((), 0, tl.int64)
    high = tokens.to(tl.int64) - 1
    while low < high:
        middle = (low + high) // 2
        before = middle // SPAN + tl.load(layout + middle * 3 + 2) < tile
        low = tl.where(before, middle + 1, low)
        high = tl.where(before, high, middle)
    return low
