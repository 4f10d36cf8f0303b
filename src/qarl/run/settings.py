"""Where a run is kept, and who hears about it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from qarl.settings import Incidental, OneOrMore, Settings


class RunSettings(Settings):
    out: Annotated[Path, Incidental] = Path("runs/default")
    """The run folder. Running the same command again resumes the run in it."""
    save_every: Annotated[int, Incidental] = Field(default=50, ge=0)
    """Steps between checkpoints. With 0, one is written only when the run ends or is asked to stop."""
    keep_checkpoints: Annotated[int, Incidental] = Field(default=2, ge=1)
    """How many of the newest checkpoints stay. The best by evaluation stays as well."""
    log_tokens: Annotated[bool, Incidental] = False
    """Also keep each response's token ids and log-probs in rollouts/ and evaluations/."""
    trackers: Annotated[OneOrMore[Literal["tensorboard", "wandb"]], Incidental] = Field(default=[])
    """Also send the metrics to tensorboard, wandb or both."""
