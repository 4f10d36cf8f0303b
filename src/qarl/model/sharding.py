"""Parameters sharded by FSDP2, which sums their gradients across ranks, block by block.

The model itself stays outside FSDP2. It runs on a quantized replica, so a forward needs no other rank.
Gradients are summed as each backward goes, or held back and summed once after the last.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, share_comm_ctx
from torch.distributed.tensor import DTensor

from qarl.distributed.ranks import Ranks
from qarl.model.config import EMBEDDING, FINAL_NORM, block_of
from qarl.model.parameters import Parameters


class ShardedParameters(Parameters):
    def __init__(
        self, names: Iterable[str], initial: Callable[[str], Tensor], device: torch.device, ranks: Ranks
    ) -> None:
        self._device = device
        mesh = init_device_mesh(device.type, (ranks.size,))
        names_by_block = defaultdict(list)
        for name in names:
            names_by_block[block_of(name)].append(name)
        self._blocks: dict[str, Any] = {}
        for key in sorted(names_by_block, key=_forward_order):
            # Each block is sharded as soon as it is made, so only one is ever whole.
            block = fully_shard(_Block(names_by_block[key], initial), mesh=mesh, reshard_after_forward=True)
            block.set_custom_all_gather(cast(Any, _NoGather()))
            block.set_unshard_in_backward(False)
            # The learner has already divided by the count over all ranks.
            block.set_gradient_divide_factor(1.0)
            block.set_force_sum_reduction_for_comms(True)
            self._blocks[key] = block
        # With one context, each block's reduction frees the buffer of the block before it.
        share_comm_ctx(list(self._blocks.values()))
        with torch.no_grad():
            # FSDP2 finishes its set-up in the first forward, and may move the shards then.
            self._through_all()
            self._sharded: dict[str, Any] = {}
            for block in self._blocks.values():
                self._sharded.update(zip(block.names, block.parameters(), strict=True))
            self.own = {name: nn.Parameter(sharded.to_local()) for name, sharded in self._sharded.items()}
        self.allocate_gradients()

    @torch.no_grad()
    def allocate_gradients(self) -> None:
        for name, sharded in self._sharded.items():
            if sharded.grad is None:
                sharded.grad = torch.zeros_like(sharded)
                self.own[name].grad = sharded.grad.to_local()

    def free_gradients(self) -> None:
        super().free_gradients()
        for sharded in self._sharded.values():
            sharded.grad = None
        for block in self._blocks.values():
            block.sums.clear()

    def gradient(self, name: str) -> Tensor:
        return self._blocks[block_of(name)].gradient(name)

    def enter(self, block: str, x: Tensor) -> Tensor:
        if self.holds_back or block not in self._blocks:
            return x
        return self._blocks[block](x)

    @torch.enable_grad()
    def sync(self) -> None:
        self._through_all().backward()

    def as_whole(self, name: str, own: Tensor) -> Tensor:
        like = self._sharded[name]
        return DTensor.from_local(
            own.detach(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    def _through_all(self) -> Tensor:
        """Pass a dummy value through every block, in the order of the forward."""
        x = torch.zeros((), device=self._device, requires_grad=True)
        for block in self._blocks.values():
            x = block(x)
        return x


class _Block(nn.Module):
    """Passes its input through. In the backward it hands FSDP2 the gradients that the block's kernels have added up."""

    def __init__(self, names: list[str], initial: Callable[[str], Tensor]) -> None:
        super().__init__()
        self.names = names
        self.values = nn.ParameterList(initial(name) for name in names)
        self.sums: dict[str, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        return _HandOver.apply(self, x, *self.values)

    def gradient(self, name: str) -> Tensor:
        if name not in self.sums:
            like = self.values[self.names.index(name)]
            self.sums[name] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        return self.sums[name]


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, x: Tensor, *_: Tensor) -> Tensor:
        ctx.block = block
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = [ctx.block.gradient(name) for name in ctx.block.names]
        ctx.block.sums.clear()
        return None, grad, *sums


class _NoGather:
    """In place of FSDP2's all-gather of the masters, whose values no forward reads. `Weights` gathers codes instead."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(self, **_: Any) -> None:
        return None


def _forward_order(block: str) -> float:
    if block == EMBEDDING:
        return -1
    if block == FINAL_NORM:
        return torch.inf
    return int(block.rpartition(".")[2])
