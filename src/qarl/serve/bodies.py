"""The bodies of requests. A parameter is honoured, or cannot change the result, or is refused by name."""

import json
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from qarl.sample.sampling import Sampling
from qarl.serve.errors import ApiError
from qarl.settings import OneOrMore

MOST_CHOICES = 128
MOST_ITEMS = 4096
"""In a list of messages, parts, tools or calls, and in an object."""
MOST_STOPS = 16
MOST_STOP_CHARACTERS = 256
MOST_TOP_LOGPROBS = 20

# Parameters that are about accounts, caches, speed or privacy on the wire, and never change a response.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Parameters that are not supported, each with the value at which it does nothing. Many clients always send these.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "functions": [],
    "logit_bias": {},
    "min_p": 0,
    "modalities": ["text"],
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "suffix": "",
}

_Item = TypeVar("_Item")
_Items = Annotated[list[_Item], Field(max_length=MOST_ITEMS, fail_fast=True)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it must be a JSON object")
        if len(fields) > MOST_ITEMS:
            raise ValueError(f"it has more than {MOST_ITEMS} fields")
        return {name: value for name, value in fields.items() if not _does_nothing(name, value)}


def _does_nothing(name: str, value: Any) -> bool:
    return value is None or name in _HARMLESS or value == _NEUTRAL.get(name)


class _Annotated(_Object):
    """Clients send an earlier reply back as they got it, with fields of their own that the model never sees."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Annotated):
    type: Literal["text"]
    text: str


class CalledFunction(_Annotated):
    name: str
    arguments: dict[str, Any]

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: Any) -> Any:
        """The API has them as JSON text, and chat templates want the object."""
        try:
            return from_json(arguments or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments
        except ValueError:
            raise ValueError("it is not valid JSON") from None


class ToolCall(_Annotated):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(_Annotated):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Items[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _Items[ToolCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        return self


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    """What both endpoints take."""

    model: str | None = None
    max_tokens: int | None = Field(None, gt=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    n: int = Field(1, gt=0, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: OneOrMore[Annotated[str, Field(max_length=MOST_STOP_CHARACTERS)]] = Field([], max_length=MOST_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("temperature")
    @classmethod
    def _divides_safely(cls, temperature: float) -> float:
        """Some clients write 1e-7 for greedy, which is what so low a temperature comes to."""
        return 0.0 if temperature < 1e-4 else temperature

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            raise _explain(failure.errors()[0]) from None

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to list at each position. None if no log-probs are wanted at all."""
        raise NotImplementedError

    def sampling(self, max_new_tokens: int) -> Sampling:
        """Without a seed, each call draws a new one."""
        return Sampling(
            samples=1,
            max_new_tokens=max_new_tokens,
            temperature=self.temperature,
            # A top_p of 0 keeps only the likeliest token.
            top_k=self.top_k if self.top_p else 1,
            top_p=self.top_p or 1.0,
            stop=[stop for stop in self.stop if stop],
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**63,
            ignore_eos=self.ignore_eos,
            top_logprobs=self.num_top_logprobs or 0,
        )


class ChatBody(Body):
    messages: _Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, gt=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    tools: _Items[dict[str, Any]] = []
    """Kept as they came, since the template writes their keys in order."""
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        for index, tool in enumerate(self.tools):
            _check_tool(tool, f"tools[{index}]")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TextBody(Body):
    prompt: list[Any] = Field(min_length=1)
    """Each is a text or a list of token ids."""
    max_tokens: int = Field(16, gt=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        if isinstance(prompt, str) or _is_ids(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MOST_CHOICES:
            raise ApiError(f"A batch may have at most {MOST_CHOICES} prompts. Send fewer.", "prompt")
        if not isinstance(prompt, list) or not all(isinstance(each, str) or _is_ids(each) for each in prompt):
            raise ValueError("give a text, a list of token ids, or a list of either")
        return prompt

    @model_validator(mode="after")
    def _has_few_choices(self) -> Self:
        if self.n * len(self.prompt) > MOST_CHOICES:
            raise ApiError(f"n times the number of prompts is over the limit of {MOST_CHOICES}. Lower it.", "n")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _check_tool(tool: dict[str, Any], param: str) -> None:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError(f'{param} must be {{"type": "function", "function": {{"name": ...}}}}.', param)
    if not isinstance(function.get("parameters") or {}, dict):
        raise ApiError(f"{param}.function.parameters must be a JSON schema.", f"{param}.function.parameters")
    if function.get("strict"):
        param += ".function.strict"
        message = f"{param} is not supported: nothing holds the model to the schema. Leave it out."
        raise ApiError(message, param, "unsupported_parameter")


def _explain(error: Mapping[str, Any]) -> ApiError:
    """One of pydantic's errors, in terms of the request's own parameters."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in error["loc"])
    param = path.removeprefix(".") or None
    if error["type"] in ("extra_forbidden", "none_required"):
        or_neutral = f", or set it to {json.dumps(_NEUTRAL[param])}" if param in _NEUTRAL else ""
        return ApiError(f"{param} is not supported. Leave it out{or_neutral}.", param, "unsupported_parameter")
    if error["type"] == "missing":
        return ApiError(f"{param} is required.", param)
    reason = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
    given = json.dumps(error["input"])
    return ApiError(f"{param or 'The body'} cannot be {given:.80}: {reason[0].lower()}{reason[1:]}.", param)
