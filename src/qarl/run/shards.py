"""A checkpoint's tensors, through torch.distributed.checkpoint. Any number of ranks reads what any number wrote.

Its safetensors storage is used, since the default one keeps a pickle.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from qarl.distributed.ranks import Ranks

SHARD_BYTES = 1 << 28
"""Of one rank's file, unless one tensor's part is larger. Writing a file takes twice its size in memory."""


def write_shards(folder: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    writer = dcp.HuggingFaceStorageWriter(str(folder), _file_numbers(tensors, ranks), save_distributed=True)
    plain = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with _plain_errors():
        dcp.save(plain, storage_writer=writer, no_dist=ranks.size == 1)


def shard_reader(folder: Path) -> Callable[[Mapping[str, Tensor]], None]:
    """A function that fills tensors in place. Each rank reads its own rows, and needs no other."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    # Otherwise each call would open every shard.
    reader.read_metadata = functools.cache(reader.read_metadata)  # type: ignore[method-assign]

    def fill(tensors: Mapping[str, Tensor]) -> None:
        with _plain_errors():
            dcp.load(dict(tensors), storage_reader=reader, no_dist=True)

    return fill


def _file_numbers(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[str, int]:
    """Which of a rank's files each tensor goes into."""
    numbers = {}
    number, size = 1, 0
    for name, tensor in tensors.items():
        own = tensor.numel() * tensor.element_size() // ranks.size
        if size and size + own > SHARD_BYTES:
            number, size = number + 1, 0
        numbers[name] = number
        size += own
    return numbers


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the original error. torch wraps whatever any rank raised, even a full disk or Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        raise next(error for error, _ in failure.failures.values()) from None
