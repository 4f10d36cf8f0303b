"""The backward of attention, as in FlashAttention: scores are computed again block by block, and never stored.

One kernel walks the keys of a tile of queries, and another walks the queries of a tile of keys. So every sum belongs to
one program, and needs no atomics. The batch is flat: each prompt is followed by its responses, which all see its keys.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.launch import launch, row_tile, tiles
from qarl.kernels.cuda.numerics import dot, narrow, widen
from qarl.kernels.cuda.quantize import int8_codes, int8_scale
from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import INT8

_LOG2_E = tl.constexpr(math.log2(math.e))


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
    by_row = {**shape, "ROWS": rows, "COLUMNS": columns // 2, "num_warps": 8}
    launch(_rotate_again, row_grid, qkv, rope, batch.layout, rotated, key_scales, num_tokens, **by_row)

    # Each query head gets gradients of its own for the keys and values that it shares. That spreads a prompt's keys,
    # which the whole group sees, over more programs.
    by_head = qkv.new_empty(num_tokens, 3, heads.num_heads, heads.head_dim)
    # For each head and query: the softmax's logsumexp in base 2, and the mean gradient of its probabilities.
    statistics = qkv.new_empty(heads.num_heads, num_tokens, 2, dtype=torch.float32)
    tile_size, key_block, query_block = _block_sizes(heads.head_dim)
    query_tiles, key_tiles = _split_into_tiles(batch.groups, tile_size, qkv.device)
    tile_grid = (len(query_tiles) * heads.num_heads,)
    shared = (grad, rotated, key_scales, statistics, by_head, num_tokens, float(heads.scale))
    by_tile = {**shape, "TILE": tile_size, "COLUMNS": max(16, columns), "num_warps": 8, "num_stages": 3}
    launch(_query_gradient, tile_grid, query_tiles, attended, *shared, BLOCK=key_block, **by_tile)
    launch(_key_value_gradient, tile_grid, key_tiles, *shared, BLOCK=query_block, **by_tile)

    grad_qkv = torch.empty_like(qkv)
    launch(_rotate_back, row_grid, by_head, rope, batch.layout, grad_qkv, num_tokens, **by_row)
    return grad_qkv


def _block_sizes(head_dim: int) -> tuple[int, int, int]:
    """The tokens of a program's tile, and how many keys or queries it takes in a step: the most that do not spill."""
    if head_dim > 128:
        return 64, 16, 16
    # Hopper multiplies straight from its large shared memory, which leaves it more registers.
    if _is_hopper():
        return 128, 64, 32
    return 128, 32, 16


def _is_hopper() -> bool:
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


@functools.lru_cache(maxsize=1)
def _split_into_tiles(groups: tuple[tuple[int, ...], ...], size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tables of the tiles of queries and of keys, for all layers. A tile lies within one prompt or one response.

    A row starts with the number of keys that its tile sees, or of queries that see it, and the largest come first.
    """
    query_tiles, key_tiles = [], []
    end = 0
    for lengths in groups:
        prompt_start, group_end = end, end + sum(lengths)
        for index, length in enumerate(lengths):
            start, end = end, end + length
            # A response sees the prompt before its own tokens, and the whole group sees a prompt.
            prefix_length = lengths[0] if index else 0
            viewers_end = end if index else group_end
            for first in range(start, end, size):
                num_rows = min(size, end - first)
                num_keys = prefix_length + first + num_rows - start
                query_tiles.append((num_keys, first, num_rows, prompt_start, prefix_length))
                key_tiles.append((viewers_end - first, first, num_rows))
    query_table = torch.tensor(sorted(query_tiles, reverse=True), dtype=torch.int32)
    key_table = torch.tensor(sorted(key_tiles, reverse=True), dtype=torch.int32)
    return query_table.to(device, non_blocking=True), key_table.to(device, non_blocking=True)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_again(
    qkv, rope, layout, rotated, key_scales, num_tokens, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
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

    at = row * HEAD_DIM + column
    a = widen(tl.load(qkv + at, inside, other=0))
    b = widen(tl.load(qkv + at + HALF, inside, other=0))
    cos, sin = _angles(rope, layout, token, column, num_tokens, HALF)
    first = widen(narrow(tl.where(is_value, a, a * cos - b * sin)))
    second = widen(narrow(tl.where(is_value, b, b * cos + a * sin)))
    if key_scales is not None:
        scale = int8_scale(first, second)
        is_key = (head >= HEADS) & ~is_value
        tl.store(key_scales + (head - HEADS) * num_tokens + token, scale, is_key & (token < num_tokens))
        step = tl.where(is_value, scale, 1.0)
        first = tl.where(head < HEADS, first, int8_codes(first, scale).to(tl.float32) * step)
        second = tl.where(head < HEADS, second, int8_codes(second, scale).to(tl.float32) * step)
    tl.store(rotated + at, narrow(first), inside)
    tl.store(rotated + at + HALF, narrow(second), inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _query_gradient(
    table, attended, grad, rotated, key_scales, statistics, by_head, num_tokens, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One head of a tile of queries. It takes the softmax online, as the forward does, and so gives `statistics`."""
    QKV_SIZE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    program = tl.program_id(0).to(tl.int64)
    tile, head = table + program // HEADS * 5, program % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    num_keys, first, num_rows = tl.load(tile), tl.load(tile + 1).to(tl.int64), tl.load(tile + 2)
    prompt_start, prefix_length = tl.load(tile + 3), tl.load(tile + 4)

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
    top = tl.full((TILE, 1), float("-inf"), tl.float32)
    mass = tl.full((TILE, 1), 0, tl.float32)
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    zeros = tl.full((TILE, BLOCK), 0, tl.float32)
    for block in range(0, prefix_blocks_end + own_length, BLOCK):
        in_prefix = block < prefix_blocks_end
        key = tl.where(in_prefix, prompt_start + block, own_start + (block - prefix_blocks_end))
        keys_left = tl.where(in_prefix, prefix_length, prefix_blocks_end + own_length) - block
        keys = _load_rows(rotated, key, HEADS + kv_head, keys_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)
        values = _load_rows(rotated, key, HEADS + KV_HEADS + kv_head, keys_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)

        scores = dot(queries, tl.trans(keys), zeros) * (scale * _LOG2_E)
        if key_scales is not None:
            key_scale = tl.load(key_scales + kv_head * num_tokens + key + offset, offset < keys_left, other=0)[None, :]
            scores *= key_scale
        # Among its own segment's keys, the last query sees all, and each query before it sees one fewer.
        num_seen = tl.where(in_prefix, keys_left, keys_left - (num_rows - 1 - row))
        scores = tl.where(offset[None, :] < num_seen, scores, float("-inf"))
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
    table, grad, rotated, key_scales, statistics, by_head, num_tokens, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """What one query head adds to a tile of keys and values. The queries that see them follow without a gap."""
    QKV_SIZE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    program = tl.program_id(0).to(tl.int64)
    tile, head = table + program // HEADS * 3, program % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    num_queries, first, num_rows = tl.load(tile), tl.load(tile + 1).to(tl.int64), tl.load(tile + 2)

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
    for block in range(0, num_queries, BLOCK):
        # Queries past the end load zeros, and so add nothing.
        query, queries_left = first + block, num_queries - block
        queries = _load_rows(rotated, query, head, queries_left, QKV_SIZE, HEAD_DIM, BLOCK, COLUMNS)
        grad_results = _load_rows(grad, query, head, queries_left, HEADS * HEAD_DIM, HEAD_DIM, BLOCK, COLUMNS)
        logsumexp, mean = tl.split(_load_rows(statistics, head * num_tokens + query, 0, queries_left, 2, 2, BLOCK, 2))

        # These tiles are [keys, queries], so that they are the left operands below as they stand.
        scores = dot(keys, tl.trans(queries), zeros) * score_scale
        is_seen = row[:, None] - block <= offset[None, :]
        probabilities = tl.exp2(tl.where(is_seen, scores - logsumexp[None, :], float("-inf")))
        grad_scores = probabilities * (dot(values, tl.trans(grad_results), zeros) - mean[None, :])
        grad_values = dot(narrow(probabilities), grad_results, grad_values)
        grad_keys = dot(narrow(grad_scores), queries, grad_keys)

    _store_rows(by_head, first, HEADS + head, num_rows, grad_keys * scale, 3 * HEADS * HEAD_DIM, HEAD_DIM)
    _store_rows(by_head, first, 2 * HEADS + head, num_rows, grad_values, 3 * HEADS * HEAD_DIM, HEAD_DIM)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_back(
    by_head, rope, layout, grad_qkv, num_tokens, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add up the query heads that share a key or a value, and undo RoPE. A row is one head of one token."""
    HALF: tl.constexpr = HEAD_DIM // 2
    SHARING: tl.constexpr = HEADS // KV_HEADS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside = (token < num_tokens) & (column < HALF)

    first_part = tl.where(head < HEADS, head, HEADS + (head - HEADS) * SHARING)
    num_parts = tl.where(head < HEADS, 1, SHARING)
    parts = by_head + (token * 3 * HEADS + first_part) * HEAD_DIM + column
    a = tl.full((ROWS, COLUMNS), 0, tl.float32)
    b = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for part in tl.static_range(SHARING):
        has_part = inside & (part < num_parts)
        a += widen(tl.load(parts + part * HEAD_DIM, has_part, other=0))
        b += widen(tl.load(parts + part * HEAD_DIM + HALF, has_part, other=0))

    cos, sin = _angles(rope, layout, token, column, num_tokens, HALF)
    is_value = head >= HEADS + KV_HEADS
    at = grad_qkv + row * HEAD_DIM + column
    tl.store(at, narrow(tl.where(is_value, a, a * cos + b * sin)), inside)
    tl.store(at + HALF, narrow(tl.where(is_value, b, b * cos - a * sin)), inside)


@triton.jit
def _angles(rope, layout, token, column, num_tokens, HALF: tl.constexpr):
    """The cosines and the sines of each token's position."""
    position = tl.load(layout + token * 3, token < num_tokens, other=0).to(tl.int64)
    at = rope + position * 2 * HALF + column
    return tl.load(at, column < HALF, other=0), tl.load(at + HALF, column < HALF, other=0)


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
