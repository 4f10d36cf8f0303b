"""The settings of episodes."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from qarl.errors import QarlError
from qarl.settings import OneOrMore, Settings
from qarl.user_code import UserFunction, function_text, is_function_text

DEFAULT_MAX_TURNS = 8
MAX_OBSERVATION_CHARS = 8000


class EpisodeSettings(Settings):
    tools: OneOrMore[str | Callable[..., Any]] = Field([])
    """Functions that the model may call, as FILE.py:FUNCTION. As in TRL, each has type hints and a docstring."""
    environment: str | Callable[..., Any] | None = None
    """A class as FILE.py:CLASS: TRL's, whose methods are tools, or SkyRL's, with `step`. With it, --reward has no
    default."""
    max_turns: int | None = Field(None, gt=0, le=10_000)
    """The most assistant turns in an episode: 8 unless given. --max-new-tokens bounds each turn."""
    max_observation_chars: int = Field(MAX_OBSERVATION_CHARS, gt=0, le=1_000_000)
    """A tool's result, or what an environment says in one turn, is cut to this many characters."""

    @property
    def user_code(self) -> list[UserFunction]:
        """The tools and the environment. Without any, a response is one turn."""
        return self.tools if self.environment is None else [*self.tools, self.environment]

    @property
    def turn_limit(self) -> int:
        return (self.max_turns or DEFAULT_MAX_TURNS) if self.user_code else 1

    @field_validator("tools", mode="before")
    @classmethod
    def _are_tools(cls, tools: Any) -> Any:
        tools = [] if tools is None else tools
        for tool in tools if isinstance(tools, list | tuple) else [tools]:
            if not _names_code(tool):
                raise ValueError("a tool is a function, or FILE.py:FUNCTION")
        return tools

    @field_validator("environment", mode="before")
    @classmethod
    def _is_an_environment(cls, environment: Any) -> Any:
        if environment is not None and not _names_code(environment):
            raise ValueError("give one class, a function that makes its instances, or FILE.py:CLASS")
        return environment

    @model_validator(mode="after")
    def _has_turns_to_limit(self) -> Self:
        if self.max_turns and not self.user_code:
            raise ValueError("--max-turns applies only to episodes. Give --tools or --environment, or leave it out.")
        return self

    @field_serializer("tools")
    def _tool_texts(self, tools: list[Any]) -> list[str]:
        return [function_text(tool) for tool in tools]

    @field_serializer("environment")
    def _environment_text(self, environment: Any) -> str | None:
        return None if environment is None else function_text(environment)


def under_our_name(given: dict[str, Any]) -> dict[str, Any]:
    """Keywords from Python, with TRL's `environment_factory` as `environment`."""
    values = dict(given)
    factory = values.pop("environment_factory", None)
    if factory is None:
        return values
    if values.get("environment") is not None:
        raise QarlError("environment_factory is TRL's name for environment. Give one of the two.")
    return values | {"environment": factory}


def without_default_reward(values: dict[str, Any]) -> dict[str, Any]:
    """An environment gives the reward, so the math grader is used only if it is named."""
    return values if values.get("environment") is None else {"reward": []} | values


def _names_code(value: Any) -> bool:
    return is_function_text(value) if isinstance(value, str) else callable(value)
