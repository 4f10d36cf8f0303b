"""Calling a user's reward function as TRL or verl would. This runs in a worker process."""

import asyncio
import inspect
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic_core import to_json

from qarl.errors import QarlError
from qarl.records import Message, Problem
from qarl.rewards.outcomes import MAX_REWARD, Batch, Response, Score
from qarl.user_code import UserFunction, function_name, load_function

_SIGNATURES = (
    "Write TRL's f(completions, **kwargs), which gives a list, "
    "or verl's f(data_source, solution_str, ground_truth, extra_info), which gives a number. "
    "--reward-kwargs gives values to other arguments."
)


class Convention(Enum):
    """The ways to call a reward, each with the arguments that it supplies."""

    TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
    VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
    VERL_BATCH = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


@dataclass(frozen=True)
class Signature:
    convention: Convention
    required_columns: list[str]
    accepted: set[str] | None
    """The names of its arguments. None if it takes `**kwargs`."""

    def accepts(self, name: str) -> bool:
        return self.accepted is None or name in self.accepted


class UserReward:
    """Called with a batch, it gives a score for each response. Called with nothing, it gives its signature."""

    def __init__(self, reward: UserFunction, kwargs: Mapping[str, Any], sees_prompt: bool) -> None:
        self._function = load_function(reward) if isinstance(reward, str) else reward
        self._kwargs = kwargs
        self._sees_prompt = sees_prompt
        self._signature = _read_signature(function_name(reward), self._function, kwargs)
        # One event loop serves every call: an async client that the function keeps is bound to its first loop.
        self._loop = asyncio.new_event_loop()
        _publish_helpers(self._function)

    def __call__(self, batch: Batch | None = None) -> Signature | list[Score]:
        if batch is None:
            return self._signature
        if self._signature.convention is Convention.TRL:
            return self._call_trl(batch)
        rows = [self._verl_arguments(response) for response in batch.responses]
        if self._signature.convention is Convention.VERL:
            return [_verl_score(self._call(row)) for row in rows]
        arguments = {}
        for name in Convention.VERL.value:
            arguments[f"{name}s"] = [row[name] for row in rows]
        results = _one_each(self._call(arguments), len(rows))
        return [_verl_score(result) for result in results]

    def _call(self, arguments: dict[str, Any]) -> Any:
        offered = {**arguments, **self._kwargs}
        accepted = {name: value for name, value in offered.items() if self._signature.accepts(name)}
        result = self._function(**accepted)
        if inspect.isawaitable(result):
            return self._loop.run_until_complete(result)
        return result

    def _call_trl(self, batch: Batch) -> list[Score]:
        count = len(batch.responses)
        logged_metrics: dict[str, list[float]] = defaultdict(list)
        logged_columns: dict[str, list[Any]] = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            logged_metrics[str(name)].append(float(value))

        def log_extra(column: str, values: Any) -> None:
            values = _as_json(values)
            logged_columns[str(column)] += values if isinstance(values, list) else [values]

        arguments = _trl_arguments(batch) | {"log_metric": log_metric, "log_extra": log_extra}
        snapshots = [response.environment for response in batch.responses if response.environment]
        if snapshots and self._signature.accepts("environments"):
            arguments["environments"] = [snapshot.restore() for snapshot in snapshots]
        results = _one_each(self._call(arguments), count)
        metrics = {name: sum(values) / len(values) for name, values in logged_metrics.items()}
        scores = []
        for index, result in enumerate(results):
            extras = {name: values[index] for name, values in logged_columns.items() if len(values) == count}
            scores.append(Score(as_reward(result), metrics, extras))
        return scores

    def _verl_arguments(self, response: Response) -> dict[str, Any]:
        columns = response.problem.columns
        ground_truth = response.problem.answer
        if isinstance(columns.get("reward_model"), Mapping):
            ground_truth = columns["reward_model"].get("ground_truth", ground_truth)
        extra_info = columns["extra_info"] if isinstance(columns.get("extra_info"), Mapping) else columns
        prompt = response.prompt_text if self._sees_prompt else ""
        # verl counts a prompt and its response as two turns.
        num_turns = 2 if response.turns is None else 1 + len(response.turns)
        return {
            "data_source": columns.get("data_source", ""),
            "solution_str": prompt + response.raw_text,
            "ground_truth": ground_truth,
            # verl adds these two.
            "extra_info": {"num_turns": num_turns, "rollout_reward_scores": {}, **extra_info},
        }


def trl_row(problem: Problem) -> dict[str, Any]:
    """The row as read. The reference stands in for a missing `answer` or `solution`, which many rewards ask for."""
    row = {} if problem.answer is None else {"answer": problem.answer, "solution": problem.answer}
    return row | dict(problem.columns)


def column_names(problems: Iterable[Problem]) -> list[str]:
    """The columns that any of the problems has, in order."""
    columns: dict[str, Any] = {}
    for problem in problems:
        columns |= trl_row(problem)
    return list(columns)


def _trl_arguments(batch: Batch) -> dict[str, Any]:
    rows = [trl_row(response.problem) for response in batch.responses]
    arguments: dict[str, Any] = {}
    for name in batch.column_names:
        arguments[name] = [row.get(name) for row in rows]
    arguments["prompts"] = [response.problem.prompt for response in batch.responses]
    arguments["completions"] = [trl_completion(response) for response in batch.responses]
    arguments["completion_ids"] = [response.token_ids for response in batch.responses]
    arguments["trainer_state"] = SimpleNamespace(**batch.trainer_state)
    return arguments


def trl_completion(response: Response) -> str | list[Message]:
    if response.turns is not None:
        return response.turns
    if isinstance(response.problem.prompt, str):
        return response.raw_text
    return [{"role": "assistant", "content": response.raw_text}]


def _read_signature(name: str, function: Any, kwargs: Mapping[str, Any]) -> Signature:
    """Tell the convention from the names of the arguments, and refuse a function that fits none."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise QarlError(f"the reward {name} is not a function. {_SIGNATURES}") from None
    refusal = QarlError(f"the reward {name}{signature} cannot be called. {_SIGNATURES}")

    named, required, takes_any = set(), [], False
    for parameter in signature.parameters.values():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any = True
        elif parameter.kind is parameter.POSITIONAL_ONLY and not has_default:
            raise refusal
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            named.add(parameter.name)
            if not has_default and parameter.name not in kwargs:
                required.append(parameter.name)

    if "solution_str" in named:
        convention = Convention.VERL
    elif "solution_strs" in named:
        convention = Convention.VERL_BATCH
    elif takes_any or named & {"completions", "completion_ids"}:
        convention = Convention.TRL
    else:
        raise refusal
    columns = [argument for argument in required if argument not in convention.value]
    if columns and convention is not Convention.TRL:
        raise refusal  # Only TRL passes the data's columns as arguments.
    return Signature(convention, columns, None if takes_any else named)


def _publish_helpers(function: Any) -> None:
    """Let a reward from a script hand the script's other functions to a process pool.

    A pool sends a function as its module and name, but the reward came to this process without its module.
    """
    function = getattr(function, "func", function)
    namespace = getattr(function, "__globals__", {})
    if module_name := namespace.get("__name__"):
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        for name, value in list(namespace.items()):
            vars(module).setdefault(name, value)


def _one_each(results: Any, count: int) -> Any:
    is_list = isinstance(results, Sized) and not isinstance(results, str | Mapping)
    if not is_list or len(results) != count:
        raise TypeError(f"it returned {results!r:.80}, not a list with a number for each of {count} completions")
    return results


def _verl_score(result: Any) -> Score:
    """verl's result is a number, or a dict of `score` and anything else."""
    if not isinstance(result, Mapping):
        return Score(as_reward(result))
    metrics, extras = {}, {}
    for key, value in result.items():
        if key == "score":
            continue
        extras[str(key)] = _as_json(value)
        if (number := _as_number(value)) is not None:
            metrics[str(key)] = number
    return Score(as_reward(result["score"]), metrics, extras)


def as_reward(value: Any) -> float:
    number = math.nan if value is None else _as_number(value)
    if number is None or abs(number) > MAX_REWARD:
        raise TypeError(f"it returned {value!r:.80}, and a reward must be None or a number within ±{MAX_REWARD:g}")
    return number


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _as_json(value: Any) -> Any:
    """Arrays become lists, and what JSON cannot hold becomes its `repr`."""

    def convert(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else repr(item)

    try:
        return json.loads(to_json(value, inf_nan_mode="null", fallback=convert))
    except ValueError:
        return repr(value)
