"""The backward of attention, as in FlashAttention: scores are computed again block by block, and never stored.

One kernel walks the keys of a tile of queries, and another walks the queries of a tile of keys. So every sum belongs to
one program, and needs no atomics. The batch is flat: each prompt is followed by its responses, which all see its keys.
The host lists what each tile must walk, so that a window bounds the work.
"""

import functools
import math
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.launch import launch, row_tile, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import int8_codes, int8_scale
from qarl.kernels.cuda.rotary import channel_pairs, rotate
from qarl.kernels.heads import NO_WINDOW, AttentionHeads
from qarl.quant.formats import INT8

_LOG2_E = tl.constexpr(math.log2(math.e))
# Below every score. It is finite so that a block with no keys for a query gives zeros, and not NaN.
_LOWEST = tl.constexpr(-3e38)


def attention_gradient(
    grad: Tensor, qkv: Tensor, attended: Tensor, rope: Tensor, batch: TokenBatch, heads: AttentionHeads
) -> Tensor:
    """The gradient of `qkv`, from that of the forward's result, `attended`."""
    num_tokens = len(qkv)
    shape = {"HEADS": heads.num_heads, "KV_HEADS": heads.num_kv_heads, "HEAD_DIM": heads.head_dim}

    rotated = torch.empty_like(qkv)
    key_scales = None
    if heads.cache_format is INT8:
        key_scales = qkv.new_empty(heads.num_kv_heads, num_tokens, dtype=torch.float32)
    rows, columns = row_tile(heads.head_dim)
    row_grid = (tiles(qkv.numel() // heads.head_dim, rows),)
    by_row = {**shape, "ROTATED": heads.rotated_size, "ROWS": rows, "COLUMNS": columns // 2, "num_warps": 8}
    launch(_rotate_again, row_grid, qkv, rope, batch.layout, rotated, key_scales, num_tokens, **by_row)

    # Each query head gets gradients of its own for the keys and values that it shares. That spreads a prompt's keys,
    # which the whole group sees, over more programs.
    by_head = qkv.new_empty(num_tokens, 3, heads.num_heads, heads.head_dim)
    # For each head and query: the softmax's logsumexp in base 2, and the mean gradient of its probabilities.
    statistics = qkv.new_empty(heads.num_heads, num_tokens, 2, dtype=torch.float32)
    tile_size, key_block, query_block = _block_sizes(heads)
    query_tiles, key_tiles, viewers = _tile_tables(batch.groups, tile_size, heads.most_keys, qkv.device)
    tile_grid = (len(query_tiles) * heads.num_heads,)
    shared = (grad, rotated, key_scales, statistics, by_head, num_tokens, float(heads.scale))
    by_tile = {**shape, "WINDOW": heads.window, "TILE": tile_size, "COLUMNS": max(16, columns)}
    by_tile |= {"num_warps": 8, "num_stages": 3}
    launch(_query_gradient, tile_grid, query_tiles, attended, *shared, BLOCK=key_block, **by_tile)
    launch(_key_value_gradient, tile_grid, key_tiles, viewers, *shared, BLOCK=query_block, **by_tile)

    grad_qkv = torch.empty_like(qkv)
    launch(_rotate_back, row_grid, by_head, rope, batch.layout, grad_qkv, num_tokens, **by_row)
    return grad_qkv


def _block_sizes(heads: AttentionHeads) -> tuple[int, int, int]:
    """The tokens of a program's tile, and how many keys or queries it takes in a step: the most that do not spill."""
    if heads.head_dim > 128:
        return (32, 32, 32) if _is_hopper() else (64, 16, 16)
    # Hopper multiplies straight from its large shared memory, which leaves it more registers.
    if _is_hopper():
        return 128, 64, 32
    return (128, 32, 16) if heads.window is None else (64, 32, 32)


def _is_hopper() -> bool:
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


# A model's layers may have a window or none.
@functools.lru_cache(maxsize=2)
def _tile_tables(
    groups: tuple[tuple[int, ...], ...], size: int, most_keys: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Tables of the tiles of queries, of the tiles of keys, and of the runs of queries that see a tile of keys.

    A tile lies within one prompt or one response. Its row starts with the number of keys that it sees, or of queries
    that see it, and the largest come first.
    """
    query_tiles, key_tiles = [], []
    viewers: list[tuple[int, int, int]] = []
    group_start = 0
    for lengths in groups:
        bounds = list(accumulate(lengths, initial=group_start))
        segments = [range(start, end) for start, end in pairwise(bounds)]
        prompt, *responses = segments
        for index, segment in enumerate(segments):
            # A response sees the prompt before its own tokens, and the responses see a prompt.
            prefix = prompt if index else range(0)
            followers = [] if index else responses
            for start in range(0, len(segment), size):
                tile = segment[start : start + size]
                query_tiles.append(_query_tile(tile, segment, prefix, most_keys))
                runs = _viewers(tile, segment, followers, most_keys)
                num_queries = sum(count for _, count, _ in runs)
                key_tiles.append((num_queries, tile.start, len(tile), len(viewers), len(runs)))
                viewers += runs
        group_start = bounds[-1]
    tables = sorted(query_tiles, reverse=True), sorted(key_tiles, reverse=True), viewers
    return tuple(torch.tensor(table, dtype=torch.int32).to(device, non_blocking=True) for table in tables)


def _query_tile(tile: range, segment: range, prefix: range, most_keys: int) -> tuple[int, ...]:
    """The number of keys, the tile's first token and size, and the first token and size of the prefix that it sees."""
    own_before = min(tile.start - segment.start, most_keys - 1)
    prefix_length = min(len(prefix), most_keys - 1 - own_before)
    num_keys = prefix_length + own_before + len(tile)
    return num_keys, tile.start, len(tile), prefix.stop - prefix_length, prefix_length


def _viewers(tile: range, segment: range, followers: list[range], most_keys: int) -> list[tuple[int, int, int]]:
    """Runs of the queries that see a tile: the first token, the size, and its position counted from the tile's."""
    reach = len(tile) + most_keys - 1
    to_segment_end = segment.stop - tile.start
    if most_keys == NO_WINDOW:
        # Only the order of the tokens matters then, and the responses follow without a gap.
        return [(tile.start, to_segment_end + sum(map(len, followers)), 0)]
    runs = [(tile.start, min(to_segment_end, reach), 0)]
    if reach > to_segment_end:
        for follower in followers:
            runs.append((follower.start, min(len(follower), reach - to_segment_end), to_segment_end))
    return runs


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_again(
    qkv, rope, layout, rotated, key_scales, num_tokens, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROTATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Queries, keys and values as the forward saw them. A row is one head of one token.

    With `key_scales`, the cache was int8. Keys then stay as codes, which bf16 holds exactly, since scores can be large.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside = (token < num_tokens) & (column < HALF)
    is_value = head >= HEADS + KV_HEADS

    first_channel, second_channel = channel_pairs(column, HEAD_DIM, ROTATED)
    first = widen(tl.load(qkv + row * HEAD_DIM + first_channel, inside, other=0))
    second = widen(tl.load(qkv + row * HEAD_DIM + second_channel, inside, other=0))
    position = tl.load(layout + token * 3, token < num_tokens, other=0).to(tl.int64)
    first, second = rotate(first, second, rope, position, column, is_value, ROTATED)
    first, second = widen(narrow(first)), widen(narrow(second))
    if key_scales is not None:
        scale = int8_scale(first, second)
        is_key = (head >= HEADS) & ~is_value
        tl.store(key_scales + (head - HEADS) * num_tokens + token, scale, is_key & (token < num_tokens))
        step = tl.where(is_value, scale, 1.0)
        first = tl.where(head < HEADS, first, int8_codes(first, scale).to(tl.float32) * step)
        second = tl.where(head < HEADS, second, int8_codes(second, scale).to(tl.float32) * step)
    tl.store(rotated + row * HEAD_DIM + first_channel, narrow(first), inside)
    tl.store(rotated + row * HEAD_DIM + second_channel, narrow(second), inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _query_gradient(
    table, attended, grad, rotated, key_scales, statistics, by_head, num_tokens, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """One head of a tile of queries. It takes the softmax online, as the forward does, and so gives `statistics`."""
    QKV_SIZE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    program = tl.program_id(0).to(tl.int64)
    tile, head = table + program // HEADS * 5, program % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    num_keys, first, num_rows = tl.load(tile), tl.load(tile + 1).to(tl.int64), tl.load(tile + 2)
    prefix_start, prefix_length = tl.load(tile + 3), tl.load(tile + 4)

    row = tl.arange(0, TILE)[:, None]
    queries = _load_rows(rotated, first, head, num_rows, QKV_SIZE, HEAD_DIM, TILE, COLUMNS)
    grad_results = _load_rows(grad, first, head, num_rows, HEADS * HEAD_DIM, HEAD_DIM, TILE, COLUMNS)
    results = _load_rows(attended, first, head, num_rows, HEADS * HEAD_DIM, HEAD_DIM, TILE, COLUMNS)
    mean = tl.sum(widen(grad_results) * widen(results), 1, keep_dims=True)

    # The blocks cover the prefix, and then the segment's own tokens, which start a new block.
    own_length = num_keys - prefix_length
    own_start = first + num_rows - own_length
    prefix_blocks_end = prefix_length + (BLOCK - prefix_length % BLOCK) % BLOCK
    offset = tl.arange(0, BLOCK)
    top = tl.full((TILE, 1), _LOWEST, tl.float32)
    mass = tl.full((TILE, 1), 0, tl.float32)
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    zeros = tl.full((TILE, BLOCK), 0, tl.float32)
    for block in range(0, prefix_blocks_end + own_length, BLOCK):
        in_prefix = block < prefix_blocks_end
        key = tl.where(in_prefix, prefix_start + block, own_start + (block - prefix_blocks_end))
        keys_left = tl.where(in_prefix, prefix_length, prefix_blocks_end + own_length) - block
        keys = _load_rows(rotated, key, HEADS + kv_head, keys_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)
        values = _load_rows(rotated, key, HEADS + KV_HEADS + kv_head, keys_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)

        scores = dot(queries, tl.trans(keys), zeros) * (scale * _LOG2_E)
        if key_scales is not None:
            key_scale = tl.load(key_scales + kv_head * num_tokens + key + offset, offset < keys_left, other=0)[None, :]
            scores *= key_scale
        # Among its own segment's keys, the last query sees all, and each query before it sees one fewer.
        num_seen = tl.where(in_prefix, keys_left, keys_left - (num_rows - 1 - row))
        is_seen = offset[None, :] < num_seen
        if WINDOW is not None:
            # How far the block's first key lies before each query. Rows past the end stand in for the last.
            distance = tl.where(in_prefix, own_length, 0) + keys_left - tl.maximum(num_rows - row, 1)
            is_seen &= distance - offset[None, :] < WINDOW
        scores = tl.where(is_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top)
        mass = mass * fade + tl.sum(weights, 1, keep_dims=True)
        top = new_top

        grad_scores = weights * (dot(grad_results, tl.trans(values), zeros) - mean)
        if key_scales is not None:
            grad_scores *= key_scale
        total = dot(narrow(grad_scores), keys, total * fade)

    at_statistics = statistics + (head * num_tokens + first + row) * 2
    tl.store(at_statistics, top + tl.log2(mass), row < num_rows)
    tl.store(at_statistics + 1, mean, row < num_rows)
    _store_rows(by_head, first, head, num_rows, total * (scale / mass), 3 * HEADS * HEAD_DIM, HEAD_DIM)


@triton.jit(do_not_specialize=["num_tokens"])
def _key_value_gradient(
    table, viewers, grad, rotated, key_scales, statistics, by_head, num_tokens, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """What one query head adds to a tile of keys and values."""
    QKV_SIZE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    program = tl.program_id(0).to(tl.int64)
    tile, head = table + program // HEADS * 5, program % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    first, num_rows = tl.load(tile + 1).to(tl.int64), tl.load(tile + 2)
    first_run, num_runs = tl.load(tile + 3).to(tl.int64), tl.load(tile + 4)

    row = tl.arange(0, TILE)
    keys = _load_rows(rotated, first, HEADS + kv_head, num_rows, QKV_SIZE, HEAD_DIM, TILE, COLUMNS)
    values = _load_rows(rotated, first, HEADS + KV_HEADS + kv_head, num_rows, QKV_SIZE, HEAD_DIM, TILE, COLUMNS)
    score_scale = scale * _LOG2_E
    if key_scales is not None:
        score_scale *= tl.load(key_scales + kv_head * num_tokens + first + row, row < num_rows, other=0)[:, None]

    offset = tl.arange(0, BLOCK)
    grad_keys = tl.full((TILE, COLUMNS), 0, tl.float32)
    grad_values = tl.full((TILE, COLUMNS), 0, tl.float32)
    zeros = tl.full((TILE, BLOCK), 0, tl.float32)
    for index in range(1 if WINDOW is None else num_runs):
        run = viewers + (first_run + index) * 3
        first_query, num_queries, lead = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2)
        for block in range(0, num_queries, BLOCK):
            # Queries past the end load zeros, and so add nothing.
            query, queries_left = first_query + block, num_queries - block
            queries = _load_rows(rotated, query, head, queries_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)
            grad_results = _load_rows(grad, query, head, queries_left, HEADS * HEAD_DIM, HEAD_DIM, BLOCK, COLUMNS)
            pairs = _load_rows(statistics, head * num_tokens + query, 0, queries_left, 2, 2, BLOCK, 2)
            logsumexp, mean = tl.split(pairs)

            # These tiles are [keys, queries], so that they are the left operands below as they stand.
            scores = dot(keys, tl.trans(queries), zeros) * score_scale
            # The offset in this block of the query that has each key's own position.
            own_offset = row[:, None] - (lead + block)
            is_seen = own_offset <= offset[None, :]
            if WINDOW is not None:
                is_seen &= offset[None, :] - own_offset < WINDOW
            probabilities = tl.exp2(tl.where(is_seen, scores - logsumexp[None, :], float("-inf")))
            grad_scores = probabilities * (dot(values, tl.trans(grad_results), zeros) - mean[None, :])
            grad_values = dot(narrow(probabilities), grad_results, grad_values)
            grad_keys = dot(narrow(grad_scores), queries, grad_keys)

    _store_rows(by_head, first, HEADS + head, num_rows, grad_keys * scale, 3 * HEADS * HEAD_DIM, HEAD_DIM)
    _store_rows(by_head, first, 2 * HEADS + head, num_rows, grad_values, 3 * HEADS * HEAD_DIM, HEAD_DIM)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_back(
    by_head, rope, layout, grad_qkv, num_tokens, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add up the query heads that share a key or a value, and apply RoPE's transpose. A row is a token's head."""
    HALF: tl.constexpr = HEAD_DIM // 2
    SHARING: tl.constexpr = HEADS // KV_HEADS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside = (token < num_tokens) & (column < HALF)

    first_part = tl.where(head < HEADS, head, HEADS + (head - HEADS) * SHARING)
    num_parts = tl.where(head < HEADS, 1, SHARING)
    parts = by_head + (token * 3 * HEADS + first_part) * HEAD_DIM
    first_channel, second_channel = channel_pairs(column, HEAD_DIM, ROTATED)
    first = tl.full((ROWS, COLUMNS), 0, tl.float32)
    second = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for part in tl.static_range(SHARING):
        has_part = inside & (part < num_parts)
        first += widen(tl.load(parts + part * HEAD_DIM + first_channel, has_part, other=0))
        second += widen(tl.load(parts + part * HEAD_DIM + second_channel, has_part, other=0))

    position = tl.load(layout + token * 3, token < num_tokens, other=0).to(tl.int64)
    is_value = head >= HEADS + KV_HEADS
    first, second = rotate(first, second, rope, position, column, is_value, ROTATED, TRANSPOSED=True)
    tl.store(grad_qkv + row * HEAD_DIM + first_channel, narrow(first), inside)
    tl.store(grad_qkv + row * HEAD_DIM + second_channel, narrow(second), inside)


@triton.jit
def _load_rows(
    tensor, first, head, count, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One head of up to `count` tokens from `first` on, padded with zeros. STRIDE is the size of a token."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at = tensor + (first + row) * STRIDE + head * HEAD_DIM + column
    return tl.load(at, (row < count) & (column < HEAD_DIM), other=0)


@triton.jit
def _store_rows(tensor, first, head, count, tile, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr):
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    at = tensor + (first + row) * STRIDE + head * HEAD_DIM + column
    tl.store(at, narrow(tile), (row < count) & (column < HEAD_DIM))
