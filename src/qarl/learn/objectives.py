"""The built-in objectives, as data, and the settings that choose one. To add one, add a row to `OBJECTIVES`.

Each is `-weight * ratio * advantage` for a token, with the ratio held to a band. They differ in the band, in whose
ratio it is, in the weight, and in what the sum is divided by. losses.py computes them; docs/method.md has the formulas.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, field_serializer, field_validator

from qarl.errors import QarlError
from qarl.learn.user_functions import check_choice
from qarl.settings import Settings
from qarl.user_code import function_text

# The paper's band and cap.
EPS_HIGH = 4e-4
DELTA_LOW = 3e-4
DELTA_HIGH = 7e-4
CAP = 2.0

CENTERING_TOKENS = 32
"""How many of its likeliest tokens the sampler reports at each position, for score centering."""


@dataclass(frozen=True)
class Band:
    """The ratios that give a gradient: up to `high` for A >= 0, and from `low` to `negative_high` for A < 0.

    With no `negative_high`, this is PPO's `min(r A, clamp(r, low, high) A)`.
    """

    low: float
    high: float
    negative_high: float = math.inf
    allows_noise: bool = False
    """Whether each side is widened by as much as rounding alone moves a response's ratio."""


@dataclass(frozen=True)
class Correction:
    """The importance weight `pi_old / mu`: of each token, or the product or geometric mean over its response."""

    over: Literal["token", "product", "mean"]
    low: float
    high: float
    drop: bool = False
    """Whether a weight out of bounds becomes 0. Otherwise it is clamped."""


@dataclass(frozen=True)
class Objective:
    band: Band
    sequence_ratio: bool = False
    """Whether all tokens of a response share one ratio, the geometric mean of theirs."""
    ratio_as_weight: bool = False
    """As in CISPO: the clipped ratio only weights `log pi`, so a clipped token keeps its gradient."""
    positive_only: bool = False
    supervised: bool = False
    """Whether `log pi` takes the place of the ratio. With advantages of 1, the loss is the cross-entropy."""
    average: Literal["responses", "tokens", "constant"] = "responses"
    correction: Correction | None = None
    centers_scores: bool = False
    """Whether the sampler's mean gradient is subtracted from each token's. See centering.py."""
    kl_coef: float = 0.0
    advantage: str = "normalized"
    """The default of --advantage."""
    dynamic_sampling: bool = False
    """The default of --dynamic-sampling."""

    def normalizer(self, lengths: list[int], max_new_tokens: int) -> int:
        """What the sum of the responses' losses is divided by."""
        counts = {
            "responses": len(lengths),
            "tokens": sum(lengths),
            "constant": len(lengths) * max_new_tokens,
        }
        return max(counts[self.average], 1)


def tbpo(
    eps_high: float = EPS_HIGH,
    delta_low: float = DELTA_LOW,
    delta_high: float = DELTA_HIGH,
    cap: float = CAP,
    beyond_cap: str = "clamp",
    allows_noise: bool = False,
) -> Objective:
    band = Band(low=1 - delta_low, high=1 + eps_high, negative_high=1 + delta_high, allows_noise=allows_noise)
    correction = Correction("mean", low=1 / cap, high=cap, drop=beyond_cap == "drop")
    return Objective(band, sequence_ratio=True, correction=correction)


PPO = Band(low=0.8, high=1.2)
OBJECTIVES = {
    "tbpo": tbpo(),  # `make_tbpo` makes it again with the bounds of the settings.
    "grpo": Objective(PPO),
    "dual-clip": Objective(replace(PPO, negative_high=3.0)),
    "dapo": Objective(replace(PPO, high=1.28), average="tokens", dynamic_sampling=True),
    "dr-grpo": Objective(PPO, average="constant", advantage="centered"),
    "gspo": Objective(Band(low=1 - 3e-4, high=1 + 4e-4), sequence_ratio=True),
    "cispo": Objective(Band(low=0.0, high=1.2, negative_high=1.2), ratio_as_weight=True, average="tokens"),
    "positive-only": Objective(PPO, positive_only=True),
    "sft": Objective(Band(low=0.0, high=math.inf), supervised=True, average="tokens"),
}
CORRECTIONS = {
    "none": None,
    "tis": Correction("token", low=0.0, high=2.0),
    "mis": Correction("token", low=0.5, high=2.0, drop=True),
    "seq-tis": Correction("product", low=0.0, high=2.0),
    "seq-mis": Correction("product", low=0.5, high=2.0, drop=True),
}


class ObjectiveSettings(Settings):
    objective: str | Callable[..., Any] = Field(
        "tbpo", description=f"The loss: {', '.join(OBJECTIVES)} (supervised), or your own as FILE.py:FUNCTION."
    )
    correction: Literal["none", "tis", "mis", "seq-tis", "seq-mis", "score-centering"] = "none"
    """How a baseline corrects for a sampler that differs from the learner. TBPO has its own weight."""
    tbpo_band: Literal["fixed", "auto"] = "fixed"
    """With auto, TBPO's band is widened by the rounding noise that is measured. With fixed, it is the three bounds."""
    tbpo_eps_high: float = Field(EPS_HIGH, ge=0, allow_inf_nan=True)
    """How far above 1 the ratio of a response with positive advantage may rise; inf turns this side off."""
    tbpo_delta_low: float = Field(DELTA_LOW, ge=0, allow_inf_nan=True)
    """How far below 1 the ratio of a response with negative advantage may fall; inf turns this side off."""
    tbpo_delta_high: float = Field(DELTA_HIGH, ge=0, allow_inf_nan=True)
    """How far above 1 the ratio of a response with negative advantage may rise; inf turns this side off."""
    tbpo_cap: float = Field(CAP, ge=1, allow_inf_nan=True)
    """TBPO's weight for the gap between sampler and learner stays between 1/cap and cap; inf turns the cap off."""
    tbpo_beyond_cap: Literal["clamp", "drop"] = "clamp"
    """Whether a weight beyond the cap is clamped to it, or drops its response."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of a KL penalty that holds the policy near the starting model."""

    @property
    def top_logprobs(self) -> int:
        """How many of its likeliest tokens the loss needs from the sampler."""
        return CENTERING_TOKENS if self.correction == "score-centering" else 0

    @field_validator("objective")
    @classmethod
    def _is_an_objective(cls, objective: Any) -> Any:
        return check_choice(objective, OBJECTIVES)

    @field_serializer("objective")
    def _as_text(self, objective: Any) -> str:
        return function_text(objective)


def make_objective(settings: ObjectiveSettings) -> Objective | None:
    """The built-in objective that the settings name. None for a user's function."""
    name = settings.objective
    is_built_in = isinstance(name, str) and name in OBJECTIVES
    if settings.correction != "none" and (name == "tbpo" or not is_built_in):
        cause = "tbpo has a correction of its own" if is_built_in else "your own loss gets the sampler's log-probs"
        raise QarlError(
            f"--correction {settings.correction} is for the baselines, since {cause}. "
            "Leave it out, or choose another --objective."
        )
    if name == "sft" and settings.correction != "none":
        raise QarlError("--correction is for sampled responses, and --objective sft has none. Leave it out.")
    if not is_built_in:
        return None
    if name == "tbpo":
        objective = make_tbpo(settings)
    elif settings.correction == "score-centering":
        objective = replace(OBJECTIVES[str(name)], centers_scores=True)
    else:
        objective = replace(OBJECTIVES[str(name)], correction=CORRECTIONS[settings.correction])
    return replace(objective, kl_coef=settings.kl_coef)


def make_tbpo(settings: ObjectiveSettings) -> Objective:
    return tbpo(
        settings.tbpo_eps_high,
        settings.tbpo_delta_low,
        settings.tbpo_delta_high,
        settings.tbpo_cap,
        settings.tbpo_beyond_cap,
        allows_noise=settings.tbpo_band == "auto",
    )
