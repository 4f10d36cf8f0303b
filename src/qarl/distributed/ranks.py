"""What the rest of qarl needs from the processes that train together.

`Ranks` itself is a single process, and does not import torch. Under torchrun, `Group` in group.py overrides its three
collectives. Every method but `rows` and `share` is a collective: all ranks must call it, in the same order.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar, cast

from qarl.errors import QarlError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Ranks:
    rank = 0
    size = 1
    """torch's world size."""
    on_this_host = 1
    """torchrun's local world size: the ranks that share this host's cores and memory."""

    def gather(self, value: T) -> list[T]:
        """All-gather of a Python value: every rank's value, in the order of the ranks."""
        return [value]

    def gather_rows(self, part: Tensor, count: int) -> Tensor:
        """All-gather of a sharded tensor: all `count` rows, from each rank's `rows` of it."""
        return part

    def exchange(self, parts: Tensor) -> Tensor:
        """All-to-all: send `parts[r]` to rank r. Row r of the result is what rank r sent here."""
        return parts

    def rows(self, count: int) -> slice:
        """This rank's rows of a sharded tensor, as FSDP2 splits them: the last ranks may get few, or none."""
        rows_per_rank = math.ceil(count / self.size)
        start = min(self.rank * rows_per_rank, count)
        stop = min(start + rows_per_rank, count)
        return slice(start, stop)

    def share(self, count: int) -> slice:
        """This rank's part of a list of work. Parts differ in length by one at most."""
        start = self.rank * count // self.size
        stop = (self.rank + 1) * count // self.size
        return slice(start, stop)

    def join(self, items: list[T]) -> list[T]:
        """Every rank's list, concatenated."""
        joined = []
        for part in self.gather(items):
            joined += part
        return joined

    def any(self, value: bool) -> bool:
        """Whether any rank's value is true."""
        return any(self.gather(value))

    def require_same(self, values: Mapping[str, object]) -> None:
        """Refuse ranks that differ in any of `values`, whose keys name them in the error."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, start=1):
            for name in [*first, *theirs]:
                if first.get(name) != theirs.get(name):
                    raise QarlError(f"ranks 0 and {rank} differ in their {name}. Give every rank the same.")

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Run `function` on every rank, and gather the results.

        If it raises a QarlError or an OSError on one rank, all ranks raise that error, so that none is left waiting.
        """
        try:
            result = function()
        except (QarlError, OSError) as error:
            self.gather((None, error))
            raise
        outcomes = self.gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def on_first(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 while the others wait, and give them all its result."""
        results = self.on_each(lambda: function() if self.rank == 0 else None)
        return cast(T, results[0])

    @contextmanager
    def entered_on_first(self, context: AbstractContextManager[T]) -> Iterator[T]:
        """A `with` block that only rank 0 enters and leaves, around a body that all ranks run."""
        with ExitStack() as stack:
            yield self.on_first(lambda: stack.enter_context(context))
            self.gather(None)  # A barrier: rank 0 leaves only when every rank has finished the body.
            self.on_first(stack.close)


ALONE = Ranks()


def launched_ranks(device: str) -> AbstractContextManager[Ranks]:
    """The ranks that torchrun started, or else this process alone."""
    if not _launched():
        return nullcontext(ALONE)
    from qarl.distributed.group import joined

    return joined(device)


def is_main_rank() -> bool:
    """Whether this is rank 0, which alone shows notes, progress and results."""
    return not _launched() or os.environ["RANK"] == "0"


def _launched() -> bool:
    # WORLD_SIZE alone does not show torchrun, since some schedulers set it for every job.
    under_torchrun = {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()
    return under_torchrun and os.environ["WORLD_SIZE"] != "1"
