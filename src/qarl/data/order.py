"""The order in which problems are trained: a pure function, so that resuming needs only a cursor."""

import hashlib
from functools import lru_cache

import numpy as np


def take(count: int, seed: int, start: int, n: int) -> list[int]:
    """Positions `start` to `start + n` of an endless stream of `range(count)`, shuffled anew in each epoch."""
    indices = []
    for position in range(start, start + n):
        epoch, offset = divmod(position, count)
        indices.append(int(_shuffled(count, seed, epoch)[offset]))
    return indices


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # Sorting by a hash gives the same order under every version of Python and NumPy.
    # Their shuffles do not promise to.
    keys = hashlib.shake_128(f"{seed}/{epoch}".encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, dtype="<u8"), kind="stable")
