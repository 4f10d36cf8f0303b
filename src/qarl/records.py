"""The small records that components pass to each other. Importing them does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from qarl.rewards.snapshots import Snapshot

PAGE_SIZE = 16
"""Tokens in a page of the cache. `kPageSize` in csrc/kernels.h must be the same."""

OUTDATED = "model.outdated"
"""An empty file in a run folder, while a checkpoint is newer than its model/."""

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
class Sequence:
    """What a learner trains on: a prompt, the tokens after it, and which of those count in the loss."""

    prompt_ids: list[int]
    token_ids: list[int]
    """The response, with its end token if it has one."""
    _: KW_ONLY
    mask: list[bool] = field(default_factory=list)
    """One for each of `token_ids`, true where the token is trained. If it is left out, all are."""

    def __post_init__(self) -> None:
        if len(self.mask) == 0:
            object.__setattr__(self, "mask", [True] * len(self.token_ids))

    @property
    def length(self) -> int:
        """The number of tokens that are trained. For a rollout, those that were sampled."""
        return sum(self.mask)


@dataclass
class EpisodeLog:
    """What happened in an episode, beyond its tokens and messages."""

    prompt_messages: int
    """How many of the rollout's messages are its prompt."""
    turn_lengths: list[int] = field(default_factory=list)
    calls: int = 0
    """Of tools, and of a text environment's `step`."""
    failed_calls: int = 0
    cut_observations: int = 0
    failure: str | None = None
    """Why the episode was lost, if it was. It then has no reward."""
    snapshot: Snapshot | None = field(default=None, repr=False)


class TopLogprobs(NamedTuple):
    """The likeliest tokens, likeliest first along the last dimension, with their fp32 log-probs after temperature."""

    token_ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class Rollout(Sequence):
    """A sequence that a policy sampled."""

    logprobs: Tensor
    """The sampler's fp32 log-prob of each response token, after temperature. It is 0 where `mask` is false."""
    text: str
    """The response without special tokens, up to the first stop string. For an episode, its last turn."""
    finished: bool
    """False when the response was cut off at the length limit."""
    version: int = 0
    """The number of updates behind the weights that sampled it."""
    entropy: float = 0.0
    """The mean entropy of the distributions that its tokens were drawn from."""
    _: KW_ONLY
    temperature: float = 1.0
    max_new_tokens: int | None = None
    """The length limit that it was sampled under, if that is known."""
    raw_text: str = ""
    """Like `text`, but with the special tokens other than end and pad tokens. If it is left out, it is `text`."""
    prompt_text: str = ""
    """The prompt as the model saw it, with its special tokens."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation, in an episode or from `policy.generate`."""
    reward: float | None = None
    """The environment's reward, if it gave one."""
    episode: EpisodeLog | None = None
    """None for a single turn without tools or an environment."""
    top: TopLogprobs | None = None
    """[tokens, k], if the sampler was asked for them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.raw_text:
            object.__setattr__(self, "raw_text", self.text)

    @property
    def failure(self) -> str | None:
        """Why its episode was lost, if it was."""
        return self.episode.failure if self.episode else None


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence, to be run in one forward."""

    tokens: list[int]
    start: int
    """The position of the first token."""
    prompt_length: int
    pages: list[int]
    """The prompt's cache pages, then the response's. A response starts a new page, so a prompt's can be shared."""
    state_from: int = -1
    """The slot of the recurrent layers' state before the first token, or -1 for zeros. Many segments may read one.

    Within a forward, segments of prompts run before those of responses, which can thus start from what they write.
    """
    state_to: int = 0
    """The slot that gets the state after the last token. It may be `state_from`. Slot 0 takes any that nobody needs."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
