"""The model that one of a run's checkpoints holds."""

import logging
from pathlib import Path

from torch import Tensor

from qarl.errors import QarlError
from qarl.kernels.products import merge_lora
from qarl.model.config import adapter_names
from qarl.model.folder import ModelFolder
from qarl.run.checkpoints import Checkpoints
from qarl.run.identity import Identity
from qarl.run.origin import first_model

logger = logging.getLogger(__name__)


class CheckpointModel(ModelFolder):
    """A checkpoint holds only what is trained. The config, the tokenizer and any frozen weights are a model's.

    Adapters are merged again on the CPU, so a few values can round differently than on a GPU or on several ranks.
    """

    def __init__(self, run: Path, choice: str, factors_only: bool = False) -> None:
        """`choice` is a step, "last" or "best"."""
        identity = Identity.read(run)
        checkpoints = Checkpoints(run / "checkpoints")
        step = _chosen_step(checkpoints, choice)
        lora_rank = identity.settings["lora_rank"]
        # The run's own model/ serves even if its first model has gone. But it has the last adapters merged in.
        needs_first_weights = bool(lora_rank) and not factors_only
        if (run / "model").is_dir() and not needs_first_weights:
            super().__init__(run)
        else:
            super().__init__(first_model(identity, needs_first_weights).name)
        self._adapted = bool(lora_rank)
        self._read = checkpoints.reader(step, "masters.", self.config.trained_shapes(lora_rank))
        logger.info("reading the checkpoint of step %d", step)

    def factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A and B of a projection's adapter."""
        a, b = adapter_names(name)
        return self._read(a), self._read(b)

    def value(self, name: str) -> Tensor:
        if not self._adapted:
            return self._read(name)
        frozen = super().value(name)
        if name.removesuffix(".weight") not in self.config.projections:
            return frozen
        a, b = self.factors(name)
        return merge_lora(frozen, a, b)


def _chosen_step(checkpoints: Checkpoints, choice: str) -> int:
    steps = list(checkpoints.paths())
    run = checkpoints.folder.parent
    if not steps:
        if (run / "model").is_dir():
            raise QarlError(f"{run} has no checkpoint. Only its model/ can be exported, in any format but peft.")
        raise QarlError(f"{run} has no checkpoint yet. Wait for one, or run its command again.")
    if choice == "best":
        for path in checkpoints.unreadable():
            logger.warning("%s is damaged, so the best is chosen without it.", path)
    named = {"last": steps[-1], "best": checkpoints.best()}
    named |= {str(step): step for step in steps}
    # A checkpoint's folder gives its step with leading zeros.
    step = named.get(choice.lstrip("0") or "0")
    if step is not None:
        return step
    cause = "was not evaluated at any checkpoint" if choice == "best" else f"has no checkpoint {choice:.40}"
    choices = [name for name, step in named.items() if step is not None]
    raise QarlError(f"{run} {cause}. Give --checkpoint one of: {', '.join(choices)}.")
