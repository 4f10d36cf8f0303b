"""What a reward is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qarl.records import Message, Problem
from qarl.rewards.snapshots import Snapshot

MAX_REWARD = 1e100
"""A larger reward is a failure, since sums and squares of it could overflow."""


@dataclass(frozen=True)
class Response:
    """A rollout as rewards see it: with its problem, and without tensors."""

    problem: Problem
    text: str
    """Without any special token."""
    raw_text: str
    """With special tokens such as `<think>`, but without the end token."""
    prompt_text: str
    """The prompt as the model read it, chat template included."""
    token_ids: list[int]
    turns: list[Message] | None = None
    """In an episode, the messages after the prompt. The texts above are then its last turn."""
    environment: Snapshot | None = None
    environment_reward: float | None = None


@dataclass(frozen=True)
class Batch:
    responses: list[Response]
    trainer_state: Mapping[str, Any]
    """The fields of TRL's `trainer_state`."""
    column_names: list[str]
    """A TRL reward gets each of these, also where the rows lack it."""
    is_trial: bool = False
    """The responses were made up to check the reward, so nothing is logged."""


@dataclass(frozen=True)
class Score:
    value: float
    """NaN where the reward does not apply."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Numbers whose means are logged."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What else the reward said of this response, as JSON data."""
    no_answer: bool = False
    """A built-in grader found no final answer."""


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised, crashed or ran out of time."""

    reason: str
    timed_out: bool = False
    abandoned: bool = False
    """The run was asked to stop, and did not wait for the call."""
    of_episode: bool = False
    """The episode failed, so the reward was not called."""


Outcome = Score | Failure
