"""Going back to the last whole step, when a step fails after it has changed the weights."""

import psutil
import torch
from torch import Tensor

from qarl.learn.state import LearnerState
from qarl.training.memory import available_memory

# A copy of at most this many bytes costs too little to go without.
_CHEAP_BYTES = 1 << 28


class Rollback:
    """A copy of the masters and the optimizer's state, in the host's memory.

    With one update a step, a failure hardly ever comes after the weights have changed, so only a cheap copy is made.
    """

    def __init__(self, state: LearnerState, several_updates: bool) -> None:
        self._state = state
        self._several_updates = several_updates
        self._copies: list[Tensor] | None = None
        self._version: int | None = None

    def keep(self) -> None:
        """Copy the present state. All ranks call this together."""
        tensors = self._state.local_tensors()
        if self._copies is None:
            wanted = self._is_worth(sum(tensor.nbytes for tensor in tensors))
            self._copies = [torch.empty_like(tensor, device="cpu") for tensor in tensors] if wanted else []
        if self._copies and self._version != self._state.version:
            self._version = None
            for copy, tensor in zip(self._copies, tensors, strict=True):
                copy.copy_(tensor)
            self._version = self._state.version

    def go_back_to(self, version: int) -> bool:
        """Make the masters and the optimizer's state those of `version`, ready to be saved. False if they are lost."""
        if self._state.version == version:
            return True
        if not self._copies or self._version != version:
            return False
        for tensor, copy in zip(self._state.local_tensors(), self._copies, strict=True):
            tensor.copy_(copy)
        self._state.version = version
        return True

    def _is_worth(self, size: int) -> bool:
        ranks = self._state.ranks
        free = available_memory(ranks.on_this_host) - psutil.Process().memory_info().rss
        # Leave as much free as the copy takes: it must not be what makes the run fail.
        has_room = free >= 2 * size
        is_useful = self._several_updates or size <= _CHEAP_BYTES
        return all(ranks.gather(has_room and is_useful))
