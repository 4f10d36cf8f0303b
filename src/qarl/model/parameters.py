"""The fp32 tensors that training changes, and where their gradients go."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter


class Parameters:
    """One process holds them whole, and gradients are added in place. `ShardedParameters` is the same for several."""

    holds_back = False
    """If true, a backward needs no other rank: its gradients stay here, whole, until `sync`."""

    def __init__(self, names: Iterable[str], initial: Callable[[str], Tensor]) -> None:
        self.own = {name: Parameter(initial(name)) for name in names}
        """This rank's rows of each, with their `.grad`."""
        self.allocate_gradients()

    def allocate_gradients(self) -> None:
        """Give zeros to each parameter that has no gradient."""
        for parameter in self.own.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def free_gradients(self) -> None:
        for parameter in self.own.values():
            parameter.grad = None

    def gradient(self, name: str) -> Tensor:
        """A whole tensor to add to, during a backward."""
        grad = self.own[name].grad
        assert grad is not None
        return grad

    def enter(self, block: str, x: Tensor) -> Tensor:
        """Mark the input of a block. Once the backward is back at `x`, the block's gradients are complete."""
        return x

    def sync(self) -> None:
        """Sum the ranks' gradients, without a backward on this rank. It adds what it has held back, or else zeros."""

    def as_whole(self, name: str, own: Tensor) -> Tensor:
        """For a checkpoint: a tensor that is sharded as the parameter `name` is, under its whole shape."""
        return own
