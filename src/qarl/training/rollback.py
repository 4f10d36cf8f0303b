"""Going back to the last whole step, when a step fails after the first of its updates."""

import psutil
import torch
from torch import Tensor

from qarl.learn.state import LearnerState
from qarl.training.memory import available_memory


class Rollback:
    """A copy of the masters and the optimizer's state, in the host's memory. It is made only where there is room."""

    def __init__(self, state: LearnerState) -> None:
        self._state = state
        self._copies: list[Tensor] | None = None
        self._version: int | None = None

    def keep(self) -> None:
        """Copy the present state. All ranks call this together."""
        tensors = self._state.local_tensors()
        if self._copies is None:
            fits = self._has_room(sum(tensor.nbytes for tensor in tensors))
            self._copies = [torch.empty_like(tensor, device="cpu") for tensor in tensors] if fits else []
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

    def _has_room(self, size: int) -> bool:
        """As much again must stay free, since the copy is not worth running out of memory for."""
        ranks = self._state.ranks
        free = available_memory(ranks.on_this_host) - psutil.Process().memory_info().rss
        return not ranks.any(free < 2 * size)
