"""Users' reward functions, in TRL's and verl's conventions: naming, loading and calling them."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from qarl.errors import QarlError
from qarl.records import Problem, Rollout
from qarl.user_code import function_name, load_function

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_SIGNATURES = (
    "Write TRL's f(completions, **kwargs), which gives a list, "
    "or verl's f(data_source, solution_str, ground_truth, extra_info), which gives a number."
)


@dataclass(frozen=True)
class Signature:
    batched: bool
    """True for TRL's convention and false for verl's."""
    columns: tuple[str, ...]
    """The columns that it cannot be called without."""


@dataclass(frozen=True)
class Score:
    value: float
    """NaN where the reward does not apply."""
    extras: Mapping[str, float] = field(default_factory=dict)


def trl_arguments(problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> dict[str, Any]:
    rows = [trl_row(problem) for problem in problems]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [problem.prompt for problem in problems],
        "completions": [
            rollout.text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": rollout.text}]
            for problem, rollout in zip(problems, rollouts, strict=True)
        ],
        "completion_ids": [list(rollout.token_ids) for rollout in rollouts],
        "trainer_state": SimpleNamespace(global_step=step),
    }


def trl_row(problem: Problem) -> dict[str, Any]:
    """The row as read. The reference stands in for a missing `answer` or `solution`, which many rewards ask for."""
    defaults = {} if problem.answer is None else {"answer": problem.answer, "solution": problem.answer}
    return defaults | {str(name): value for name, value in problem.columns.items()}


def verl_arguments(problem: Problem, rollout: Rollout) -> dict[str, Any]:
    columns = problem.columns
    model, extra = columns.get("reward_model"), columns.get("extra_info")
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": rollout.text,
        "ground_truth": model.get("ground_truth", problem.answer) if isinstance(model, Mapping) else problem.answer,
        "extra_info": dict(extra if isinstance(extra, Mapping) else columns),
    }


class Caller:
    """Lives in a worker. Called with arguments it gives scores, and with none the function's signature."""

    def __init__(self, reward: str | Callable[..., Any]) -> None:
        self._function = load_function(reward) if isinstance(reward, str) else reward
        # One loop serves every call, since a client that the function keeps is bound to its first loop.
        self._loop = asyncio.new_event_loop()
        name = function_name(reward)
        try:
            signature = inspect.signature(self._function)
        except (TypeError, ValueError):
            raise QarlError(f"the reward {name} is not a function. {_SIGNATURES}") from None
        parameters = signature.parameters.values()
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        required = [p.name for p in parameters if p.default is p.empty and p.name in named]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        batched = "solution_str" not in named
        missing = tuple(p for p in required if p not in (_TRL_ARGUMENTS if batched else _VERL_ARGUMENTS))
        usable = ("completions" in named or "completion_ids" in named or takes_all) if batched else not missing
        if not usable or any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise QarlError(f"the reward {name}{signature} cannot be called. {_SIGNATURES}")
        self._signature = Signature(batched, missing)
        self._accepts = None if takes_all else set(named)

    def __call__(self, arguments: dict[str, Any] | None = None) -> Signature | list[Score]:
        if arguments is None:
            return self._signature
        if not self._signature.batched:
            result = self._call(arguments)
            if not isinstance(result, Mapping):
                return [Score(_score(result))]
            extras = {str(key): _number(value) for key, value in result.items() if key != "score"}
            return [Score(_score(result["score"]), {key: x for key, x in extras.items() if x is not None})]
        logged = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            logged[str(name)].append(float(value))

        count = len(arguments["completions"])
        result = self._call(arguments | {"log_metric": log_metric, "log_extra": lambda *_, **__: None})
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
            raise TypeError(f"it returned {result!r:.80}, not a list with a number for each of {count} completions")
        means = {name: sum(values) / len(values) for name, values in logged.items()}
        return [Score(_score(value), means) for value in result]

    def _call(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**{k: v for k, v in arguments.items() if self._accepts is None or k in self._accepts})
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        return None


def _score(value: Any) -> float:
    number = math.nan if value is None else _number(value)
    if number is None or math.isinf(number):
        raise TypeError(f"it returned {value!r:.80}, and a reward must be a finite number or None")
    return number
