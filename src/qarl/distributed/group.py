"""Several ranks, over torch.distributed: gloo for Python values and a CPU's tensors, and NCCL for a GPU's."""

import atexit
import functools
import gc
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
_PATIENCE = timedelta(hours=2)
_LEAVING_SECONDS = 20


class Group(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.values = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.values)
        return values

    def gather_rows(self, part: Tensor, count: int) -> Tensor:
        each = -(-count // self.size)
        own, whole = part.new_empty((each, *part.shape[1:])), part.new_empty((each * self.size, *part.shape[1:]))
        own[: len(part)] = part
        # As bytes, since gloo does not know every type.
        dist.all_gather(list(whole.view(torch.uint8).chunk(self.size)), own.view(torch.uint8))
        return whole[:count]

    def exchange(self, parts: Tensor) -> Tensor:
        result = parts.new_empty(parts.shape)
        dist.all_to_all_single(result.view(torch.uint8), parts.contiguous().view(torch.uint8))
        return result


@contextmanager
def joined(device: str) -> Iterator[Group]:
    # FSDP2's objects refer to each other, so an earlier run's shards last until a collection.
    gc.collect()
    try:
        yield _connect(device != "cpu" and torch.cuda.is_available())
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        cause = " ".join(str(error).partition("Exception raised from")[0].split())
        raise QarlError(
            f"rank {os.environ['RANK']} lost contact with the others. See what stopped them, and run the same command "
            f"again to resume. The cause here: {cause:.1000}"
        ) from None


@functools.cache
def _connect(on_gpus: bool) -> Group:
    """Once in a process, so that a script can train several runs in turn."""
    if on_gpus:
        if (local := int(os.environ["LOCAL_RANK"])) >= (count := torch.cuda.device_count()):
            raise QarlError(f"each rank needs a GPU of its own, and this host has {count}. Lower --nproc-per-node.")
        torch.cuda.set_device(local)
    if dist.is_initialized():
        return Group()
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_PATIENCE)
    atexit.register(_leave, group := Group())
    return group


def _leave(group: Group) -> None:
    """NCCL waits here for ranks that are still in a collective. The alarm ends a failed rank, so that the job ends."""
    if dist.is_initialized():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LEAVING_SECONDS)
        dist.destroy_process_group()
        # Only this joins its threads. One that frees the last message while Python shuts down aborts the process.
        del group.values
        signal.alarm(0)
