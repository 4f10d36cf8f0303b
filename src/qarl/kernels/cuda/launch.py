"""How every kernel is launched, so that only a tile chooses the binary, and never the batch or an address.

Triton compiles a new binary for an integer that is 1 or a multiple of 16, and for a pointer that is not aligned. Each
may lay a tile out differently, and so add in another order. So the model's dimensions are constants, sizes that depend
on the batch are named in `do_not_specialize`, and every pointer is aligned.
"""

from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED = triton.knobs.runtime.interpret
# Values that one program of a row-wise kernel holds, unless one row is longer.
BLOCK = 4096
# All that a thread can have. Left to itself, the assembler may spill to fit one more program on a multiprocessor.
MOST_REGISTERS = 255


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Tensors that the kernel writes must be whole allocations, since any other may be copied."""
    if all(grid):
        kernel[grid](*map(_aligned, arguments), **constants, enable_fp_fusion=False)


def row_tile(width: int, most_columns: int | None = None) -> tuple[int, int]:
    """The rows and columns of a row-wise kernel's tile. They depend on the width alone."""
    columns = power_of_two(min(width, most_columns or width))
    return max(1, BLOCK // max(columns, 16)), columns


def warps_for(values: int) -> int:
    return 8 if values <= BLOCK else 16


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _aligned(value: Any) -> Any:
    if isinstance(value, Tensor) and (value.data_ptr() % 16 or not value.is_contiguous()):
        return value.clone(memory_format=torch.contiguous_format)
    return value
