"""What a learner holds: the fp32 masters, the optimizer's state, and the quantized weights made from the masters."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.kernels.select import select_kernels
from qarl.learn.optimizer import Optimizer
from qarl.learn.settings import LearnerSettings
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.footprint import model_bytes, require_room
from qarl.model.masters import Adapters, Masters
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import CacheName
from qarl.sample.calibration import find_calibration


class LearnerState:
    def __init__(self, folder: ModelFolder, settings: LearnerSettings, ranks: Ranks, run: Path | None = None) -> None:
        """`run` is a run or a saved learner that this one goes on from, and whose calibration it keeps."""
        self.folder = folder
        self.ranks = ranks
        self.version = 0
        """The number of updates that have been applied."""
        self.has_gradient = False
        """Whether a backward has run since the last update."""

        update = settings.update
        self._sampler_plan = make_plan(folder.config, settings.quant)
        self._learner_plan = self._sampler_plan if update.learner == "aligned" else bf16_plan(folder.config)
        self._sampler_cache = settings.kv_cache
        self._learner_cache: CacheName = self._sampler_cache if update.learner == "aligned" else "bf16"
        self._kernels = kernels = select_kernels(settings.hardware.device, self._sampler_plan.values(), update.backward)
        self._models: tuple[Transformer, Transformer] | None = None
        needed = model_bytes(folder.config, self._sampler_plan) + _trained_bytes(folder.config, settings) / ranks.size
        require_room(kernels, needed, "training this model", "--lora-rank, --optimizer muon, more ranks", ranks)
        self.calibration = find_calibration(folder, settings.quant, kernels, run, ranks)

        self.masters: Masters | Adapters
        if update.lora_rank:
            self.masters = Adapters(folder, kernels, update.lora_rank, update.seed, ranks, self.calibration)
        else:
            self.masters = Masters(folder, kernels, ranks)
        self.optimizer = Optimizer(
            self.masters.parameters, self.masters.matrices, settings.optimizer, kernels.gradients.dtype, ranks
        )
        self.masters.store.holds_back = update.gradient_sync == "update"
        # The KV cache can use the gradients' memory. One process on a CPU keeps them: fresh pages would slow each step.
        self._frees_gradients = kernels.device.type != "cpu" or ranks.size > 1
        self._free_unused_gradients()
        self.reference: Transformer | None = None
        """The starting model, for a KL penalty."""
        if settings.objective.kl_coef:
            self.reference = Transformer(self._quantize(self._learner_plan), kv_cache=self._learner_cache)
        self.requantize()

    def learner_model(self) -> Transformer:
        return (self._models or self.requantize())[0]

    def sampler_model(self) -> Transformer:
        return (self._models or self.requantize())[1]

    @contextmanager
    def adding_gradient(self) -> Iterator[None]:
        """Backwards run inside this, and set `has_gradient`."""
        self.masters.store.allocate_gradients()
        try:
            yield
        finally:
            self._free_unused_gradients()

    def update(self, lr: float) -> float:
        """Apply the gradient, and give its norm. If that is not finite, nothing has changed."""
        # Count it first, so that masters whose update fails half-way are not taken for the last version's.
        self.version += 1
        self.has_gradient = False
        # The backward gave the gradients of the calibrated weights. Make them the masters'.
        for name, parameter in self.masters.parameters.items():
            assert parameter.grad is not None
            self.calibration.apply_factors(name, parameter.grad, self.ranks)
        norm = self.optimizer.step(lr)
        self._free_unused_gradients()
        if math.isfinite(norm):
            self.requantize()
        else:
            self.version -= 1
        return norm

    def requantize(self) -> tuple[Transformer, Transformer]:
        """Make the learner's and the sampler's weights from the masters. Call it whenever those have changed."""
        # Drop the old weights first, so that both are never in memory. If this is interrupted, the next use repeats it.
        self._models = None
        weights = self._quantize(self._learner_plan)
        learner = Transformer(weights, self.masters, self._learner_cache)
        # An aligned learner and its sampler share one `Weights`: the same codes, not a copy of them.
        if self._sampler_plan != self._learner_plan:
            weights = self._quantize(self._sampler_plan)
        self._models = learner, Transformer(weights, kv_cache=self._sampler_cache)
        return self._models

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds, as live tensors. After copying a checkpoint into them, call `requantize`."""
        as_whole = self.masters.store.as_whole
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.masters.parameters.items():
            tensors[f"masters.{name}"] = as_whole(name, parameter)
        for name, value in self.optimizer.state_tensors().items():
            owner = name.rpartition(".")[0]
            # A counter is the same on every rank. The other state is sharded as its parameter is.
            tensors[f"optimizer.{name}"] = as_whole(owner, value) if value.ndim else value
        return tensors

    def local_tensors(self) -> list[Tensor]:
        """This rank's part of `tensors`."""
        parameters = [parameter.detach() for parameter in self.masters.parameters.values()]
        return parameters + list(self.optimizer.state_tensors().values())

    def _free_unused_gradients(self) -> None:
        if self._frees_gradients and not self.has_gradient:
            self.masters.store.free_gradients()

    def _quantize(self, plan: Plan) -> Weights:
        config = self.folder.config
        return Weights.quantize(config, plan, self._kernels, self.masters, self.version, self.ranks, self.calibration)


def _trained_bytes(config: ModelConfig, settings: LearnerSettings) -> float:
    """The least that the masters, their gradients and the optimizer's state take, over all ranks."""
    lora_rank = settings.update.lora_rank
    num_trained = sum(map(math.prod, config.trained_shapes(lora_rank).values()))
    num_frozen = sum(map(math.prod, config.shapes.values())) if lora_rank else 0
    moments = 2 if settings.optimizer.optimizer == "muon" else 8
    return (8 + moments) * num_trained + config.stored_bytes * num_frozen
