"""Several ranks, over torch.distributed: gloo for Python values and a CPU's tensors, and NCCL for a GPU's."""

import atexit
import functools
import gc
import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qarl.distributed.ranks import Ranks, T
from qarl.errors import QarlError

# The longest that one rank waits for a live one, which may be sampling, grading or writing. A dead one shows at once.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_SHUTDOWN_SECONDS = 20


class Group(Ranks):
    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # Python values go over gloo, so that they need no GPU memory.
        self.object_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.object_group)
        return values

    def gather_rows(self, part: Tensor, count: int) -> Tensor:
        # All-gather needs parts of one size, so the last ranks pad theirs.
        rows_per_rank = math.ceil(count / self.size)
        padded = part.new_empty((rows_per_rank, *part.shape[1:]))
        padded[: len(part)] = part
        whole = part.new_empty((rows_per_rank * self.size, *part.shape[1:]))
        dist.all_gather(list(_as_bytes(whole).chunk(self.size)), _as_bytes(padded))
        return whole[:count]

    def exchange(self, parts: Tensor) -> Tensor:
        result = parts.new_empty(parts.shape)
        dist.all_to_all_single(_as_bytes(result), _as_bytes(parts.contiguous()))
        return result


def _as_bytes(tensor: Tensor) -> Tensor:
    """Tensors are sent as bytes, because gloo does not support every dtype."""
    return tensor.view(torch.uint8)


@contextmanager
def joined(device: str) -> Iterator[Group]:
    """Connect to the other ranks. Losing contact with them inside the block becomes a `QarlError`."""
    # Free the shards of any earlier run in this process. FSDP2's reference cycles keep them alive until a collection.
    gc.collect()
    on_gpus = device != "cpu" and torch.cuda.is_available()
    try:
        yield _connect(on_gpus)
    except RuntimeError as error:
        # gloo raises a plain RuntimeError, which only its text tells from others.
        lost_contact = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if not lost_contact:
            raise
        message, _, _cpp_traceback = str(error).partition("Exception raised from")
        cause = " ".join(message.split())
        raise QarlError(
            f"rank {os.environ['RANK']} lost contact with the others. See what stopped them, and run the same command "
            f"again to resume. The cause here: {cause:.1000}"
        ) from None


@functools.cache
def _connect(on_gpus: bool) -> Group:
    """A process connects once and stays connected, so that a script can train several runs in turn."""
    if on_gpus:
        local_rank = int(os.environ["LOCAL_RANK"])
        num_gpus = torch.cuda.device_count()
        if local_rank >= num_gpus:
            raise QarlError(f"each rank needs a GPU of its own, and this host has {num_gpus}. Lower --nproc-per-node.")
        torch.cuda.set_device(local_rank)
    if dist.is_initialized():  # By the user's script, which then also shuts it down.
        return Group()
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    group = Group()
    atexit.register(_disconnect, group)
    return group


def _disconnect(group: Group) -> None:
    if not dist.is_initialized():
        return
    # NCCL's shutdown waits for ranks that are still in a collective, which after a failure is for ever.
    # The alarm then kills this process, and torchrun ends the job.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SHUTDOWN_SECONDS)
    dist.destroy_process_group()
    # Dropping the last reference joins gloo's threads. One that still ran while Python shut down would abort it.
    del group.object_group
    signal.alarm(0)
