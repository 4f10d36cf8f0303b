"""The weights that training changes: fp32 masters of everything, or low-rank adapters on frozen weights.

`value` gives this rank's rows of a weight, which for one process are all of them.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.kernels.protocol import Kernels
from qarl.model.config import adapter_names
from qarl.model.folder import ModelFolder
from qarl.model.parameters import Parameters


class _Trained:
    def __init__(self, names: Iterable[str], initial: Callable[[str], Tensor], kernels: Kernels, ranks: Ranks) -> None:
        def placed(name: str) -> Tensor:
            return initial(name).to(kernels.device, torch.float32)

        if ranks.size == 1:
            self.store = Parameters(names, placed)
        else:
            # FSDP2 takes seconds to import.
            from qarl.model.sharding import ShardedParameters

            self.store = ShardedParameters(names, placed, kernels.device, ranks)
        self.parameters, self._gradients = self.store.own, kernels.gradients

    def enter(self, block: str, x: Tensor) -> Tensor:
        return self.store.enter(block, x)

    def idle(self) -> None:
        self.store.idle()


class Masters(_Trained):
    """Every weight in fp32, since most steps are too small to move a bf16 value."""

    def __init__(self, source: ModelFolder, kernels: Kernels, ranks: Ranks = ALONE) -> None:
        super().__init__(source.config.shapes, source.value, kernels, ranks)
        self.matrices = {f"{name}.weight" for name in source.config.projections}

    def value(self, name: str) -> Tensor:
        return self.parameters[name].detach()

    def add(self, name: str, grad: Tensor, rows: Tensor | None = None) -> None:
        total = self.store.gradient(name)
        if rows is None:
            total.add_(grad)
        else:
            total.index_add_(0, rows, grad)

    def add_product(self, name: str, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        self._gradients.add_product(self.store.gradient(name), grad, x, offsets)


class Adapters(_Trained):
    """LoRA: each projection is `frozen + B @ A`, merged before it is quantized, so rollouts cost nothing extra."""

    def __init__(self, source: ModelFolder, kernels: Kernels, rank: int, seed: int, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._frozen = {
            name: source.value(name)[ranks.rows(shape[0])].to(kernels.device, copy=ranks.size > 1)
            for name, shape in source.config.shapes.items()
        }
        self._whole: dict[str, Tensor] = {}
        """The backward needs both factors whole. They are small, so every rank keeps them as `value` last saw them."""
        random, shapes = torch.Generator().manual_seed(seed), source.config.trained_shapes(rank)
        for a, b in map(adapter_names, source.config.projections):
            self._whole[a] = (torch.rand(shapes[a], generator=random) * 2 - 1) * shapes[a][-1] ** -0.5
            self._whole[b] = torch.zeros(shapes[b])
        super().__init__(self._whole, self._whole.__getitem__, kernels, ranks)
        self.matrices = set(self.parameters)

    def value(self, name: str) -> Tensor:
        """All ranks call this together."""
        a, b = adapter_names(name)
        if a not in self.parameters:
            return self._frozen[name]
        for factor in (a, b):
            self._whole[factor] = self._ranks.gather_rows(self.parameters[factor].detach(), len(self._whole[factor]))
        # Experts are sharded whole, so a stack's rows need only their own A.
        right = self._whole[a] if self._whole[a].ndim == 2 else self.parameters[a].detach()
        return (self.parameters[b].detach() @ right).add_(self._frozen[name])

    def add(self, name: str, grad: Tensor, rows: Tensor | None = None) -> None:
        """Embeddings, norms and biases are frozen."""

    def add_product(self, name: str, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        (a, b), gradients = adapter_names(name), self._gradients
        if a in self.parameters:
            through_b = gradients.matmul(grad, self._whole[b].to(grad.dtype), offsets)
            through_a = gradients.matmul(x, self._whole[a].mT.contiguous().to(x.dtype), offsets)
            gradients.add_product(self.store.gradient(a), through_b, x, offsets)
            gradients.add_product(self.store.gradient(b), grad, through_a, offsets)
