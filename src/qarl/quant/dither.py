"""Rounding to bf16 in such a way that small changes of a weight are kept on average.

A checkpoint's weights lie on the bf16 grid, so rounding to nearest undoes any change of less than half a step.
Here each weight has a threshold of its own, anywhere between two neighbours on the grid. Of the weights that have
moved a hundredth of a step, one in a hundred takes the whole step.
"""

import functools
import hashlib
import math

import numpy as np
import torch
import xxhash
from torch import Tensor

# The noise repeats after this many weights. It is a prime, so that repeats do not line up with a matrix's columns.
_PERIOD = 1_048_573


def dither(values: Tensor, name: str, first_place: int = 0) -> Tensor:
    """A bf16 copy of `values`, which start at `first_place` in the flattened weight `name`.

    The thresholds depend only on the name and the place. A value that is on the grid stays as it is.
    """
    if values.dtype is torch.bfloat16:
        return values.clone()
    noise = _period_at(name, first_place, values.device)

    # A bf16 number is the upper half of an fp32 one. Add noise to the lower half, and then cut it off.
    bits = values.float().flatten().view(torch.int32)
    upper_halves = torch.empty_like(bits, dtype=torch.int16)
    for chunk, out in zip(bits.split(_PERIOD), upper_halves.split(_PERIOD), strict=True):
        noisy = chunk + noise[: len(chunk)]
        noisy >>= 16
        out.copy_(noisy)
    return upper_halves.view(torch.bfloat16).view(values.shape)


def random_offsets(values: Tensor, name: str, first_place: int = 0) -> Tensor:
    """The same noise as a number from 0 up to 1 for each of `values`."""
    noise = _period_at(name, first_place, values.device)[: values.numel()] / 2**16
    return noise.repeat(math.ceil(values.numel() / _PERIOD))[: values.numel()].view(values.shape)


def _period_at(name: str, first_place: int, device: torch.device) -> Tensor:
    start = (xxhash.xxh3_64_intdigest(name.encode()) + first_place) % _PERIOD
    return _noise(device)[start : start + _PERIOD]


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Two periods of 16-bit numbers. Stored runs depend on them, so they come from a hash and not from a generator."""
    random_bytes = hashlib.shake_128(b"qarl").digest(2 * _PERIOD)
    period = np.frombuffer(random_bytes, "<u2").astype(np.int32)
    return torch.from_numpy(period).repeat(2).to(device)
