"""Log-probs and draws. One program walks a whole row of the vocabulary, block by block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.cuda.launch import BLOCK, launch, row_tile, tiles
from qarl.kernels.protocol import Scores

# Probabilities are counted in whole parts of this, since whole numbers add exactly in any order.
_PARTS = tl.constexpr(2.0**40)


def score(logits: Tensor, temperature: float, tokens: Tensor) -> Scores:
    logprobs = logits.new_empty(len(logits))
    entropy = logits.new_empty(len(logits))
    _launch(_score, logits, temperature, tokens, logprobs, entropy)
    return Scores(tokens, logprobs, entropy)


def sample(logits: Tensor, temperature: float, uniforms: Tensor) -> Scores:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    _launch(_draw, logits, temperature, uniforms, tokens)
    return score(logits, temperature, tokens)


def _launch(kernel: triton.JITFunction, logits: Tensor, temperature: float, *per_row: Tensor) -> None:
    count, width = logits.shape
    rows, columns = row_tile(width, BLOCK)
    launch(
        kernel, (tiles(count, rows),), logits, *per_row, count, float(temperature), WIDTH=width, ROWS=rows,
        COLUMNS=columns, num_warps=16,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _score(
    logits, tokens, logprobs, entropy, count, temperature, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, block, top = _open_rows(logits, count, WIDTH, ROWS, COLUMNS)
    masses, moments = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        shifted = (tl.load(block + start, column < WIDTH - start, other=float("-inf")) - top) / temperature
        weights = tl.exp(shifted)
        masses += weights
        moments += weights * tl.maximum(shifted, -104.0)
    mass = tl.sum(masses, 1, keep_dims=True)
    own = tl.load(logits + row * WIDTH + tl.load(tokens + row, row < count, other=0), row < count, other=0)
    tl.store(logprobs + row, (own - top) / temperature - tl.log(mass), row < count)
    tl.store(entropy + row, tl.log(mass) - tl.sum(moments, 1, keep_dims=True) / mass, row < count)


@triton.jit(do_not_specialize=["count"])
def _draw(logits, uniforms, tokens, count, temperature, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, block, top = _open_rows(logits, count, WIDTH, ROWS, COLUMNS)
    masses = tl.full((ROWS, COLUMNS), 0, tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        masses += _parts(block + start, column < WIDTH - start, top, temperature)
    mass = tl.sum(masses, 1, keep_dims=True)
    uniform = tl.load(uniforms + row, row < count, other=0)
    remaining = tl.minimum((uniform * mass.to(tl.float64)).to(tl.int64), mass - 1)
    passed = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        parts = _parts(block + start, column < WIDTH - start, top, temperature)
        passed += (tl.cumsum(parts, 1) <= remaining).to(tl.int32)
        remaining -= tl.sum(parts, 1, keep_dims=True)
    tl.store(tokens + row, tl.sum(passed, 1, keep_dims=True).to(tl.int64), row < count)


@triton.jit
def _open_rows(logits, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The program's rows, a block's columns, the first block, and each row's largest logit."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    # Rows past the end read the last one, and store nothing.
    block = logits + tl.minimum(row, count - 1) * WIDTH + column
    tops = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        tops = tl.maximum(tops, tl.load(block + start, column < WIDTH - start, other=float("-inf")))
    return row, column, block, tl.max(tops, 1, keep_dims=True)


@triton.jit
def _parts(block, inside, top, temperature):
    """A NaN counts as 1, so that a spoiled row still gives a token that exists."""
    weights = tl.exp((tl.load(block, inside, other=0) - top) / temperature)
    return (tl.where(inside, tl.where(weights == weights, weights, 1.0), 0.0) * _PARTS).to(tl.int64)
