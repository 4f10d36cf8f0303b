"""Calling a user's tools and environment as TRL or SkyRL would. This runs in an episode's own process."""

import asyncio
import contextlib
import gc
import inspect
import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from qarl.episodes.settings import EpisodeSettings
from qarl.errors import QarlError
from qarl.records import Message, Problem
from qarl.rewards.snapshots import Snapshot, take_snapshot
from qarl.rewards.user_rewards import as_reward
from qarl.user_code import function_name

_MOST_MESSAGES = 100
_LONGEST_PROMPT = 1_000_000


@dataclass(frozen=True)
class Description:
    tool_schemas: list[dict[str, Any]]
    has_step: bool
    """Whether it is a text environment, which answers every turn."""
    has_reward: bool


@dataclass(frozen=True)
class Observation:
    """What a tool or a step gave back."""

    messages: list[Message]
    was_cut: bool
    failed: bool = False
    done: bool = False


class Environment:
    """One episode's tools and environment. The parent process calls the public methods by name."""

    def __init__(self, settings: EpisodeSettings, tools: list[Any], factory: Any) -> None:
        self._settings = settings
        self._functions = tools
        self._factory = factory
        self._instance: Any = None
        self._reward_of_steps = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None

    def describe(self) -> Description:
        """Refuse what fits no convention. An instance is made only if the class cannot be told without one."""
        if self._factory is None:
            return Description(_schemas(self._functions), has_step=False, has_reward=False)
        cls = getattr(self._factory, "func", self._factory)  # A partial holds its class.
        if not inspect.isclass(cls):
            # A function that takes SkyRL's `extras` cannot be called without a row.
            if "extras" in inspect.signature(self._factory).parameters:
                return Description(_schemas(self._functions), has_step=True, has_reward=True)
            cls = type(self._make_instance({}))
        has_step = hasattr(cls, "step")
        if not has_step and not hasattr(cls, "reset"):
            raise QarlError(
                f"the environment {cls.__name__} has neither `reset` nor `step`. "
                "Give it `reset(**row)` and tools as methods, as in TRL, or `step(text)`, as in SkyRL."
            )
        methods = [getattr(cls, name) for name in _tool_names(cls)]
        return Description(_schemas(self._functions + methods), has_step, has_step or hasattr(cls, "get_reward"))

    def seed(self, seed: int) -> None:
        """Forked processes would all draw numpy's same numbers, and Python's would differ from run to run."""
        random.seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)

    def reset(self, problem: Problem, messages: list[Message]) -> list[Message]:
        """Make the instance, and give the messages that the episode starts with."""
        row = {"prompt": problem.prompt, **problem.columns}
        self._instance = instance = self._make_instance(row)
        if hasattr(instance, "reset"):
            text = self._run(instance.reset, **_accepted(instance.reset, row))
            if text is not None:
                messages[-1]["content"] += _as_text(text)
        if hasattr(instance, "step") and hasattr(instance, "init"):
            started = self._run(instance.init, messages)
            messages = _as_messages(started[0] if isinstance(started, tuple) else started or messages)
        if len(str(messages)) > _LONGEST_PROMPT:
            raise ValueError(f"the environment made a prompt of over {_LONGEST_PROMPT:,} characters")
        return messages

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Observation:
        """As in TRL, an exception goes back to the model."""
        tools = {function_name(tool): tool for tool in self._functions}
        if self._instance is not None:
            for method in _tool_names(type(self._instance)):
                tools[method] = getattr(self._instance, method)
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            content = _as_text(self._run(tools[name], **arguments))
            failed = False
        except Exception as error:
            content = str({"error": str(error)})
            failed = True
        messages, was_cut = self._cut([{"role": "tool", "name": name, "content": content}])
        return Observation(messages, was_cut, failed=failed)

    def step(self, text: str) -> Observation:
        result = self._run(self._instance.step, text)
        if not isinstance(result, Mapping) or "done" not in result:
            raise QarlError(
                f"step returned {result!r:.80}, not a dict of observations, reward and done. "
                "If it is meant as a tool, give it another name."
            )
        self._reward_of_steps += as_reward(result.get("reward") or 0.0)
        messages, was_cut = self._cut(_as_messages(result.get("observations") or []))
        return Observation(messages, was_cut, done=bool(result["done"]))

    def finish(self, with_snapshot: bool) -> tuple[float | None, Snapshot | None]:
        """The episode's reward, and a copy of the instance for rewards that take `environments`."""
        instance = self._instance
        reward = None
        if hasattr(instance, "step"):
            reward = self._reward_of_steps
        elif hasattr(instance, "get_reward"):
            reward = as_reward(self._run(instance.get_reward))
        snapshot = take_snapshot(instance, self._settings.environment) if with_snapshot else None
        return reward, snapshot

    def close(self) -> None:
        """Clean up, since the process is about to be killed."""
        try:
            # In TRL's kind, a public `close` is a tool.
            if hasattr(self._instance, "step") and hasattr(self._instance, "close"):
                self._run(self._instance.close)
        finally:
            # Let the instance's files be flushed, and its temporary folders removed.
            self._instance = None
            gc.collect()
            kill_children(os.getpid())

    def _make_instance(self, row: dict[str, Any]) -> Any:
        """SkyRL's classes take the row as `extras`, and a configuration."""
        parameters = inspect.signature(self._factory).parameters
        arguments: dict[str, Any] = {}
        if "extras" in parameters:
            arguments["extras"] = row | {"max_turns": self._settings.turn_limit}
        if "env_config" in parameters and parameters["env_config"].default is inspect.Parameter.empty:
            arguments["env_config"] = {}
        return self._factory(**arguments)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not inspect.isawaitable(result):
            return result
        # One event loop serves the whole episode: an async client is bound to its first loop.
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)

    def _cut(self, messages: list[Message]) -> tuple[list[Message], bool]:
        """The messages within the limit on characters, and whether any was cut."""
        room = self._settings.max_observation_chars
        kept: list[Message] = []
        for message in messages:
            content = message["content"]
            if len(content) > room:
                content = f"{content[:room]} [{len(content) - room} more characters were cut]"
                return [*kept, message | {"content": content}], True
            kept.append(message)
            room -= len(content)
        return kept, False


def kill_children(pid: int) -> None:
    """End the programs that an episode's process has started. Otherwise they would pile up until the run ends."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def _tool_names(cls: type) -> list[str]:
    """The methods of an environment that are tools. A text environment has none."""
    if hasattr(cls, "step"):
        return []
    names = []
    for name, _ in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and name not in ("reset", "get_reward"):
            names.append(name)
    return names


def _schemas(tools: list[Any]) -> list[dict[str, Any]]:
    schemas = {}
    for tool in tools:
        # This takes a second to import, which an environment without tools is spared.
        from transformers.utils import get_json_schema

        name = function_name(tool)
        if name in schemas:
            raise QarlError(f"two tools are named {name}. Rename one, or leave it out.")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:
            raise QarlError(
                f"the tool {name} cannot be described to the model: {error!s:.300} "
                "Give it type hints, and a docstring whose `Args:` section describes each argument."
            ) from None
    return list(schemas.values())


def _accepted(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    """The columns that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return row
    return {name: value for name, value in row.items() if name in parameters}


def _as_text(value: Any) -> str:
    """TRL lets a result be a list of blocks, such as {"type": "text", "text": "7"}."""
    if isinstance(value, list) and value and all(_is_text_block(item) for item in value):
        return "".join(str(block["text"]) for block in value)
    return str(value)


def _is_text_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "text" and "text" in item


def _as_messages(values: Any) -> list[Message]:
    if not isinstance(values, list | tuple) or len(values) > _MOST_MESSAGES:
        raise TypeError(f"the environment gave {values!r:.80}, not a list of up to {_MOST_MESSAGES} messages")
    messages = []
    for value in values:
        if not isinstance(value, Mapping) or not {"role", "content"} <= value.keys():
            raise TypeError(f"the environment gave {value!r:.80}, not a message with a role and content")
        messages.append({"role": f"{value['role']:.100}", "content": _as_text(value["content"])})
    return messages
