"""The small records that components pass to each other. Importing them does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

PAGE_SIZE = 16
"""Tokens in a page of the cache. `kPageSize` in csrc/kernels.h must be the same."""

Message = dict[str, Any]
Prompt = str | list[Message]


@dataclass(frozen=True)
class Problem:
    prompt: Prompt
    answer: str | None
    """The final answer alone. None where a user's reward needs none."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row as it was read, for users' rewards."""


@dataclass(frozen=True)
class Rollout:
    prompt_ids: list[int]
    token_ids: list[int]
    """The response, with its end token if it has one."""
    logprobs: Tensor
    """The sampler's fp32 log-prob of each response token, after temperature."""
    text: str
    finished: bool
    """False when the response was cut off at the length limit."""
    version: int = 0
    """The number of updates behind the weights that sampled it."""
    entropy: float = 0.0
    """The mean entropy of the distributions that its tokens were drawn from."""


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence, to be run in one forward."""

    tokens: list[int]
    start: int
    """The position of the first token."""
    prompt_length: int
    pages: list[int]
    """The prompt's cache pages, then the response's. A response starts a new page, so a prompt's can be shared."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Heads:
    """The shape of attention."""

    queries: int
    keys: int
    size: int
    scale: float

    @property
    def widths(self) -> list[int]:
        """Of the queries, keys and values in one row."""
        return [self.queries * self.size, self.keys * self.size, self.keys * self.size]
