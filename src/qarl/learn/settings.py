"""The learner's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from qarl.kernels.settings import BackwardName
from qarl.learn.objectives import ObjectiveSettings
from qarl.learn.optimizer_settings import OptimizerSettings
from qarl.sample.policy_settings import PolicySettings
from qarl.settings import Incidental, Settings


class UpdateSettings(Settings):
    learner: Literal["aligned", "bf16"] = "aligned"
    """The learner's forward: the sampler's own low-bit arithmetic, or bf16 as in the paper's baseline."""
    backward: BackwardName = "auto"
    """auto takes the fastest products that keep the gradient close, and learns from equal responses once. float
    multiplies dequantized weights, response by response."""
    micro_batch_tokens: Annotated[int, Incidental] = Field(1280, gt=0)
    """Tokens in one forward and backward. It bounds memory, and changes the result only by rounding."""
    recompute_activations: Annotated[bool, Incidental] = False
    """Keep only each layer's input, and compute the rest again in the backward: far less memory, more time."""
    gradient_sync: Annotated[Literal["auto", "update", "micro-batch"], Incidental] = "auto"
    """How often ranks sum their gradients. update is faster, and each rank holds 4 more bytes for every trained weight.
    auto is update in a run that has room for it. It changes the result only by rounding."""
    lora_rank: int = Field(0, ge=0, le=4096)
    """Train low-rank adapters of this rank on frozen weights. 0 trains all weights."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the adapters' first values."""


@dataclass(frozen=True)
class LearnerSettings(PolicySettings):
    """The keywords of `qarl.Learner`."""

    update: UpdateSettings
    objective: ObjectiveSettings
    optimizer: OptimizerSettings
