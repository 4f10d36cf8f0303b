"""The model that one of a run's checkpoints holds."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import adapter_names
from qarl.model.folder import ModelFolder
from qarl.run.checkpoints import Checkpoints

logger = logging.getLogger(__name__)


class CheckpointModel(ModelFolder):
    """A checkpoint holds only what is trained. The config, the tokenizer and any frozen weights are `base`'s."""

    def __init__(self, run: Path, choice: str, base: str | Path, settings: dict[str, Any]) -> None:
        """`choice` is a step, "last" or "best". `settings` are the run's."""
        checkpoints = Checkpoints(run / "checkpoints")
        step = _chosen_step(checkpoints, choice)
        super().__init__(base)
        self._adapted = bool(settings["lora_rank"])
        self._read = checkpoints.reader(step, "masters.", self.config.trained_shapes(settings["lora_rank"]))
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
        return (b @ a).add_(frozen)


def _chosen_step(checkpoints: Checkpoints, choice: str) -> int:
    steps, run = list(checkpoints.paths()), checkpoints.folder.parent
    if not steps:
        raise QarlError(f"{run} has no checkpoint. Only its model/ can be exported, as hf or compressed-tensors.")
    named = {"last": steps[-1], "best": checkpoints.best()} | {str(step): step for step in steps}
    if step := named.get(choice.lstrip("0")):
        return step
    cause = "was not evaluated at any checkpoint" if choice == "best" else f"has no checkpoint {choice:.40}"
    choices = [name for name, step in named.items() if step]
    raise QarlError(f"{run} {cause}. Give --checkpoint one of: {', '.join(choices)}.")
