"""The weights that training changes: fp32 masters of everything, or LoRA adapters on frozen weights.

Each is both a `Source` to quantize, and the `GradientBuffers` of a backward.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.kernels.products import merge_lora
from qarl.kernels.protocol import Kernels, LoraBuffers
from qarl.model.calibration import UNCALIBRATED, Calibration
from qarl.model.config import adapter_names
from qarl.model.folder import ModelFolder
from qarl.model.parameters import Parameters


class _Trained:
    def __init__(self, names: Iterable[str], initial: Callable[[str], Tensor], kernels: Kernels, ranks: Ranks) -> None:
        def initial_on_device(name: str) -> Tensor:
            return initial(name).to(kernels.device, torch.float32)

        if ranks.size == 1:
            self.store = Parameters(names, initial_on_device)
        else:
            # FSDP2 takes seconds to import.
            from qarl.model.sharding import ShardedParameters

            self.store = ShardedParameters(names, initial_on_device, kernels.device, ranks)
        self.parameters = self.store.own

    def enter(self, block: str, x: Tensor) -> Tensor:
        return self.store.enter(block, x)


class Masters(_Trained):
    """Every weight in fp32, since most steps are too small to move a bf16 value."""

    def __init__(self, source: ModelFolder, kernels: Kernels, ranks: Ranks = ALONE) -> None:
        super().__init__(source.config.shapes, source.value, kernels, ranks)
        self.matrices = {f"{name}.weight" for name in source.config.projections}
        """The parameters that Muon may orthogonalize."""

    def value(self, name: str) -> Tensor:
        """This rank's rows of a weight."""
        return self.parameters[name].detach()

    def buffer(self, name: str) -> Tensor:
        return self.store.gradient(name)


class Adapters(_Trained):
    """LoRA: each projection is `frozen + B @ A`, merged before it is quantized, so rollouts cost nothing extra."""

    def __init__(
        self,
        source: ModelFolder,
        kernels: Kernels,
        rank: int,
        seed: int,
        ranks: Ranks = ALONE,
        calibration: Calibration = UNCALIBRATED,
    ) -> None:
        self._ranks = ranks
        self._calibration = calibration
        self._frozen = {}
        for name, shape in source.config.shapes.items():
            own_rows = source.value(name)[ranks.rows(shape[0])]
            # Copy a shard: as a view, it would keep the whole weight alive.
            self._frozen[name] = own_rows.to(kernels.device, copy=ranks.size > 1)

        self._whole_factors: dict[str, Tensor] = {}
        """The backward needs both factors whole. They are small, so every rank keeps them as `value` last saw them."""
        generator = torch.Generator().manual_seed(seed)
        shapes = source.config.trained_shapes(rank)
        for projection in source.config.projections:
            a, b = adapter_names(projection)
            bound = shapes[a][-1] ** -0.5
            self._whole_factors[a] = (torch.rand(shapes[a], generator=generator) * 2 - 1) * bound
            self._whole_factors[b] = torch.zeros(shapes[b])

        super().__init__(self._whole_factors, self._whole_factors.__getitem__, kernels, ranks)
        self.matrices = set(self.parameters)

    def value(self, name: str) -> Tensor:
        """This rank's rows of a weight, with its adapter merged in. All ranks call this together."""
        a, b = adapter_names(name)
        if a not in self.parameters:
            return self._frozen[name]
        own_a, own_b = self.parameters[a].detach(), self.parameters[b].detach()
        whole = self._whole_factors
        whole[a] = self._ranks.gather_rows(own_a, len(whole[a]))
        whole[b] = self._ranks.gather_rows(own_b, len(whole[b]))
        # A stack of experts is sharded by expert, so this rank's experts need only their own A.
        is_stack = own_a.ndim == 3
        return merge_lora(self._frozen[name], own_a if is_stack else whole[a], own_b)

    def buffer(self, name: str) -> LoraBuffers | None:
        """Only projections are trained. Embeddings, norms, routers and biases are frozen."""
        a, b = adapter_names(name)
        if a not in self.parameters:
            return None
        # The backward sees the calibrated matrix, so it needs the A and the B that make that one.
        calibrated_a, calibrated_b = self._whole_factors[a].clone(), self._whole_factors[b].clone()
        self._calibration.apply_factors(a, calibrated_a)
        self._calibration.apply_factors(b, calibrated_b)
        return LoraBuffers(calibrated_a, calibrated_b, self.store.gradient(a), self.store.gradient(b))
