"""The optimizer's settings and its learning-rate schedule."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from qarl.settings import Settings


class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With muon, the layers' matrices use Muon and the other weights use AdamW, at the same learning rate."""
    lr: float = Field(1e-6, ge=0)
    """The learning rate, after warm-up and before decay."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay. Norms and biases are left out."""
    warmup_steps: int = Field(0, ge=0)
    """The steps over which the learning rate rises linearly to --lr."""
    decay_steps: int = Field(0, ge=0)
    """The steps after warm-up over which the learning rate falls to --min-lr; 0 keeps it constant."""
    decay_shape: Literal["cosine", "linear"] = "cosine"
    """The curve of that fall."""
    min_lr: float = Field(0.0, ge=0)
    """The learning rate once the decay is over."""
    max_grad_norm: float = Field(1.0, gt=0, allow_inf_nan=True)
    """A gradient with a larger norm is scaled down to this one; inf turns clipping off."""

    @model_validator(mode="after")
    def _decay_falls(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}. Lower it, or raise --lr.")
        return self

    def lr_at(self, step: int) -> float:
        """The learning rate of every update in a run's step, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if not self.decay_steps:
            return self.lr
        done = min((step - 1 - self.warmup_steps) / self.decay_steps, 1.0)
        left = 1 - done
        if self.decay_shape == "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left
