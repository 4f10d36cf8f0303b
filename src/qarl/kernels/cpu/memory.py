"""Memory for the kernels' results."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

_LARGE_BYTES = 1 << 18
_CACHE_LINE = 64


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    """`torch.empty`, but a large tensor comes from plain `malloc`, through NumPy.

    torch asks for aligned memory, and glibc then leaves scraps between the blocks that keep freed ones from merging.
    The heap would grow to twice a micro-batch's activations.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    # The recorder is a dispatch mode of its own thread, and must see every allocation there.
    if size < _LARGE_BYTES or _get_current_dispatch_mode() is not None:
        return torch.empty(shape, dtype=dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    offset = -memory.ctypes.data % _CACHE_LINE
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
