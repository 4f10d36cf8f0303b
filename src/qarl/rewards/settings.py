"""The settings of rewards."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from qarl.settings import Incidental, OneOrMore, Settings
from qarl.user_code import function_text, is_function_text

GRADERS = ("math", "choice")
USER_TIMEOUT = 30.0
_Weight = Annotated[float, Field(ge=-1e30, le=1e30)]  # Beyond this, sums could overflow.


class RewardSettings(Settings):
    reward: OneOrMore[str | Callable[..., Any]] = Field(["math"])
    """`math`, `choice`, FILE.py:FUNCTION or MODULE:FUNCTION, with TRL's or verl's signature. Several are summed."""
    reward_weights: OneOrMore[_Weight] = Field([])
    """One weight for each reward. Without them, each has weight 1."""
    reward_kwargs: dict[str, Any] = Field({})
    """Further arguments for your reward functions, as a JSON object. It is verl's `reward_kwargs`."""
    reward_sees_prompt: bool = False
    """Start `solution_str` with the prompt and its chat template, as older verl did."""
    reward_timeout: Annotated[float | None, Incidental] = Field(None, gt=0, le=86400)
    """Seconds that one call of a reward, a tool or an environment may take: 5 for the math grader, otherwise 30."""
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

    @field_validator("reward_kwargs", mode="before")
    @classmethod
    def _reward_kwargs_are_json(cls, kwargs: Any) -> Any:
        """A run records them as JSON, so values from Python must survive that too."""
        try:
            return json.loads(kwargs if isinstance(kwargs, str) else json.dumps(kwargs))
        except (TypeError, ValueError):
            raise ValueError('give a JSON object, such as {"scale": 2}') from None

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
