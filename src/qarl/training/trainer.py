"""The parts of a run, put together."""

from pathlib import Path

import torch
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.evaluate.grading import Encoded
from qarl.kernels.select import select_kernels
from qarl.learn.learner import Learner
from qarl.learn.objectives import make_objective
from qarl.learn.optimizer import Optimizer
from qarl.model.folder import ModelFolder
from qarl.model.masters import Adapters, Masters
from qarl.model.plan import bf16_plan, make_plan
from qarl.model.saving import save_model
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.rewards.rewarder import Rewarder
from qarl.sample.sampling import Sampling
from qarl.training.advice import divergence
from qarl.training.experience import Collector
from qarl.training.memory import check_memory
from qarl.training.samplers import BuiltinSampler, make_sampler
from qarl.training.settings import TrainSettings


class Trainer:
    def __init__(
        self, settings: TrainSettings, folder: ModelFolder, problems: Encoded, rewarder: Rewarder, ranks: Ranks = ALONE
    ) -> None:
        self.settings, self.folder, self.ranks = settings, folder, ranks
        config = folder.config
        plan = learner_plan = make_plan(config, settings)
        kernels = select_kernels(settings.device, plan.values())
        if settings.learner == "bf16":
            learner_plan = bf16_plan(config)
        if settings.memory_check:
            check_memory(config, settings, max(len(ids) for _, ids in problems), ranks)

        self.masters = (
            Adapters(folder, kernels, settings.lora_rank, settings.seed, ranks)
            if settings.lora_rank
            else Masters(folder, kernels, ranks)
        )
        model = Transformer(Weights.quantize(config, learner_plan, kernels, self.masters, ranks=ranks), self.masters)
        # An aligned learner and its sampler are one object: the same codes, not a copy of them.
        self.sampled = (
            model
            if learner_plan == plan
            else Transformer(Weights.quantize(config, plan, kernels, self.masters, ranks=ranks))
        )
        reference = Transformer(Weights.quantize(config, learner_plan, kernels, folder)) if settings.kl_coef else None
        objective = make_objective(settings)
        optimizer = Optimizer(self.masters.parameters, self.masters.matrices, settings, kernels.gradients.dtype, ranks)
        self.engine = BuiltinSampler(self.sampled, folder, settings)
        self.sampler = make_sampler(settings, folder, self.engine, ranks)
        self.learner = Learner(
            model,
            reference,
            objective,
            optimizer,
            settings,
            settings.temperature,
            settings.max_new_tokens,
            self.sampler.exact,
            ranks,
        )
        self.collector = Collector(self.sampler, rewarder, problems, objective, settings, ranks)

    def update_sampler(self, version: int) -> None:
        """The learner requantizes after each update, so only a sampler with codes of its own must do so too."""
        self._hand_over()
        self.sampler.load(version)

    def _hand_over(self) -> None:
        old = self.sampled.weights
        if old.plan == self.learner.model.weights.plan:
            self.sampled = self.learner.model
        else:
            new = Weights.quantize(old.config, old.plan, old.kernels, self.masters, old.version + 1, self.ranks)
            self.sampled = Transformer(new)
        self.engine.model = self.sampled

    def refuse_divergence(self, step: int) -> None:
        """Sample one token, so that weights which give NaN are never saved or evaluated."""
        _, prompt = self.collector.problems[0]
        [probe] = self.engine.generate([prompt[-1:]], Sampling.parse({"max_new_tokens": 1}))
        if self.ranks.any(not probe.logprobs.isfinite().all()):
            raise divergence(step, "the model's log-probs are not finite")

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds, as live tensors."""
        whole, state = self.masters.store.as_whole, self.learner.optimizer.state_tensors()
        return {f"masters.{name}": whole(name, value) for name, value in self.masters.parameters.items()} | {
            f"optimizer.{name}": whole(name.rpartition(".")[0], value) if value.ndim else value
            for name, value in state.items()
        }

    def resume(self, cursor: int) -> None:
        """Call this once a checkpoint has been copied into `tensors`."""
        self.collector.cursor = cursor
        self.learner.requantize()
        self._hand_over()

    def save_model(self, out: Path) -> None:
        save_model(out, self.folder, self.masters.value, torch.float32, self.ranks)
