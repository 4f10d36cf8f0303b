"""The processes that train together. `Ranks` itself is one process alone, and does not import torch.

Every method but `share` and `rows` is collective: all ranks must call it, in the same order.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from qarl.errors import QarlError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Ranks:
    rank = 0
    size = 1
    on_this_host = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        return [value]

    def gather_rows(self, part: Tensor, count: int) -> Tensor:
        """A tensor of `count` rows, from each rank's `rows` of it."""
        return part

    def exchange(self, parts: Tensor) -> Tensor:
        """Send `parts[r]` to rank r. Row r of the result is what rank r sent here."""
        return parts

    def rows(self, count: int) -> slice:
        """This rank's rows of a sharded tensor, as FSDP2 deals them: the last ranks may get few, or none."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def share(self, count: int) -> slice:
        """This rank's part of a list of work. Parts differ in length by one at most."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def join(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    def any(self, value: bool) -> bool:
        return any(self.gather(value))

    def require_same(self, values: Mapping[str, object]) -> None:
        """Refuse ranks that differ in any of `values`, whose keys are nouns."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, start=1):
            if differing := [name for name in {**first, **theirs} if first.get(name) != theirs.get(name)]:
                raise QarlError(f"ranks 0 and {rank} differ in their {differing[0]}. Give every rank the same.")

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets bad input or a file's error, all raise it."""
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
        return self.on_each(lambda: None if self.rank else function())[0]  # type: ignore[return-value]

    @contextmanager
    def entered_on_first(self, context: AbstractContextManager[T]) -> Iterator[T]:
        """A `with` block that only rank 0 enters and leaves, around a body that all ranks run."""
        with ExitStack() as stack:
            yield self.on_first(lambda: stack.enter_context(context))
            self.gather(None)
            self.on_first(stack.close)


ALONE = Ranks()


def launched_ranks(device: str) -> AbstractContextManager[Ranks]:
    """The ranks that torchrun started, or else this process alone."""
    if not _launched():
        return nullcontext(ALONE)
    from qarl.distributed.group import joined

    return joined(device)


def is_main_rank() -> bool:
    """Only rank 0 shows notes, progress and results, since the others would repeat them."""
    return not _launched() or os.environ["RANK"] == "0"


def _launched() -> bool:
    # Some schedulers set WORLD_SIZE for any job.
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() and os.environ["WORLD_SIZE"] != "1"
