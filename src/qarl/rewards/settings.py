"""The settings of rewards."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from qarl.settings import Incidental, OneOrMore, Settings
from qarl.user_code import function_text, is_function_text

GRADERS = ("math", "choice")


class RewardSettings(Settings):
    reward: OneOrMore[str | Callable[..., Any]] = Field(["math"], min_length=1)
    """`math`, `choice`, or FILE.py:FUNCTION with TRL's or verl's signature. Several are summed."""
    reward_weights: OneOrMore[float] = Field([])
    """One weight for each reward. Without them, each has weight 1."""
    reward_timeout: Annotated[float | None, Incidental] = Field(None, gt=0, le=86400)
    """Seconds that one call of a reward may take. Without it, 5 for the math grader and 30 for your own."""
    reward_workers: Annotated[int | None, Incidental] = Field(None, ge=1, le=256)
    """The most processes that a reward may use. Without it, one for each of a rank's cores, up to 8."""
    overlong_tokens: int = Field(0, ge=0)
    """DAPO's length penalty grows over this many tokens before --max-new-tokens. 0 turns it off."""
    overlong_penalty: float = Field(1.0, ge=0)
    """What that penalty takes from a response of full length."""

    @property
    def needs_answer(self) -> bool:
        return any(reward in GRADERS for reward in self.reward)

    @field_validator("reward")
    @classmethod
    def _reward_forms(cls, rewards: list[Any]) -> list[Any]:
        for reward in rewards:
            if isinstance(reward, str) and reward.endswith(".py"):
                raise ValueError("a file needs the name of its function too, as FILE.py:FUNCTION")
            if isinstance(reward, str) and reward not in GRADERS and not is_function_text(reward):
                raise ValueError("a reward is math, choice or FILE.py:FUNCTION")
        return rewards

    @model_validator(mode="after")
    def _reward_weights_match(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"--reward-weights has {len(self.reward_weights)} values and --reward has {len(self.reward)}. "
                "Give one weight for each reward."
            )
        return self

    @field_serializer("reward")
    def _reward_texts(self, rewards: list[Any]) -> list[str]:
        return [function_text(reward) for reward in rewards]
