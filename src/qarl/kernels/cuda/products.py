"""The two products of a GEMM's backward. cuBLAS takes a dense layer's, and one launch takes all experts' at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qarl.kernels.cuda.gemm import find_rows
from qarl.kernels.cuda.launch import launch, power_of_two, tiles
from qarl.kernels.cuda.numerics import dot, narrow
from qarl.kernels.products import DequantizedBackward

# The longest side of a tile of the result, and the bytes of the summed index that one step loads.
# Three stages of such steps take 96 KiB of shared memory, which every card has.
_TILE = 128
_STEP_BYTES = 128


class GroupedBackward(DequantizedBackward):
    """A `GemmBackward` that never reads the experts' row counts, which only the device knows."""

    def matmul(self, x: Tensor, matrix: Tensor, offsets: Tensor | None) -> Tensor:
        if offsets is None:
            return x @ matrix
        num_experts, k, n = matrix.shape
        out = x.new_empty(len(x), n)
        # This many tiles cover any split of the rows, and those left over return at once.
        row_tiles = min(len(x), tiles(len(x), _TILE) + num_experts - 1)
        columns = _side(n)
        launch(
            _grouped_matmul, (row_tiles * tiles(n, columns),), _span(x), matrix, offsets, out, X_STRIDE=x.stride(0),
            N=n, K=k, EXPERTS=num_experts, LANES=power_of_two(num_experts), ROWS=_TILE, COLUMNS=columns,
            STEP=min(_side(k), _STEP_BYTES // x.itemsize), num_warps=8, num_stages=3,
        )  # fmt: skip
        return out

    def add_product(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        if offsets is not None:
            num_experts, n, k = total.shape
            rows, columns = _side(n), _side(k)
            launch(
                _add_grouped_product, (num_experts * tiles(n, rows) * tiles(k, columns),), total, _span(grad), x,
                offsets, GRAD_STRIDE=grad.stride(0), N=n, K=k, ROWS=rows, COLUMNS=columns,
                STEP=_STEP_BYTES // x.itemsize, num_warps=8, num_stages=3,
            )  # fmt: skip
        elif total.is_cuda:
            # cuBLAS adds bf16 products straight into fp32. Torch offers that on no other device.
            torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
        else:
            super().add_product(total, grad, x, None)


def _side(size: int) -> int:
    """A side of a tile. Tensor cores take none shorter than 16, which LoRA's rank may be."""
    return min(_TILE, max(16, power_of_two(size)))


def _span(matrix: Tensor) -> Tensor:
    """The memory from a matrix's first value to its last. `launch` would copy a slice of columns, but not this."""
    num_rows, num_columns = matrix.shape
    return matrix.as_strided(((num_rows - 1) * matrix.stride(0) + num_columns,), (1,))


@triton.jit
def _grouped_matmul(
    x, matrices, offsets, out, X_STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr,
    LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`out[rows] = x[rows] @ matrices[expert]`. Neighbouring programs share rows of `x`, which so stay in the cache."""
    COLUMN_TILES: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    expert, first, end = find_rows(offsets, program // COLUMN_TILES, EXPERTS, LANES, ROWS)
    if first >= end:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    column = program % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    along = tl.arange(0, STEP)

    at_x = x + row * X_STRIDE + along[None, :]
    at_matrix = matrices + (expert * K + along[:, None]) * N + column
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, K, STEP):
        left = tl.load(at_x, (row < end) & (along[None, :] < K - start), other=0)
        right = tl.load(at_matrix, (along[:, None] < K - start) & (column < N), other=0)
        total = dot(left, right, total)
        at_x += STEP
        at_matrix += STEP * N
    if out.dtype.element_ty == tl.bfloat16:
        total = narrow(total)
    tl.store(out + row * N + column, total, (row < end) & (column < N))


@triton.jit
def _add_grouped_product(
    totals, grad, x, offsets, GRAD_STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`totals[expert] += grad[tokens].T @ x[tokens]`. A program owns its tile and walks all the expert's tokens."""
    ROW_TILES: tl.constexpr = (N + ROWS - 1) // ROWS
    COLUMN_TILES: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    expert = program // (ROW_TILES * COLUMN_TILES)
    first = tl.load(offsets + expert)
    num_tokens = tl.load(offsets + expert + 1) - first
    if num_tokens == 0:
        return
    row = program // COLUMN_TILES % ROW_TILES * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    along = tl.arange(0, STEP)

    token = first.to(tl.int64) + along
    at_grad = grad + token[None, :] * GRAD_STRIDE + row
    at_x = x + token[:, None] * K + column
    at_total, inside = totals + (expert * N + row) * K + column, (row < N) & (column < K)
    total = tl.load(at_total, inside, other=0)
    for start in range(0, num_tokens, STEP):
        has_token = along < num_tokens - start
        left = tl.load(at_grad, has_token[None, :] & (row < N), other=0)
        right = tl.load(at_x, has_token[:, None] & (column < K), other=0)
        total = dot(left, right, total)
        at_grad += STEP * GRAD_STRIDE
        at_x += STEP * K
    tl.store(at_total, total, inside)
