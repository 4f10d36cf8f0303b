"""The card's clock, memory and graphs. In a dry run the CPU stands in for it."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch

from qarl.kernels.cores import usable_cores
from qarl.kernels.cuda.graphs import GraphRecorder

SIDE_WORKERS = min(8, max(1, usable_cores() // 2))
"""How many processes compile or test side by side."""


def now() -> float:
    """The time, once the card has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_memory() -> None:
    """Give back what earlier cases left, and start a new peak."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    return torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0.0


def new_recorder() -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    """It turns a function into a replay of its CUDA graph."""
    return GraphRecorder() if torch.cuda.is_available() else lambda function: function


def capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def runs(scheme: str) -> bool:
    return scheme != "fp8" or not torch.cuda.is_available() or capability() >= 89
