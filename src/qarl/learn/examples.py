"""What `forward_backward` is given, checked and put into one form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.records import Rollout, Sequence, TopLogprobs


@dataclass(eq=False)
class Example:
    """One sequence to learn from."""

    prompt_ids: list[int]
    token_ids: list[int]
    mask: Tensor
    advantage: Tensor
    """One number, or one for each token."""
    temperature: float = 1.0
    max_new_tokens: int = 0
    rollout_logprobs: Tensor | None = None
    """The sampler's. None, like `version`, for a sequence that was not sampled."""
    version: int | None = None
    old_logprobs: Tensor | None = None
    """The learner's on the weights that sampled. None when those are the present weights."""
    top: TopLogprobs | None = None
    """The sampler's likeliest tokens, if it was asked for them."""
    old_top_logprobs: Tensor | None = None
    """Like `old_logprobs`, for those tokens."""

    @property
    def num_trained_tokens(self) -> int:
        return int(self.mask.sum())


def make_examples(sequences: Iterable[Any], advantages: Any, config: ModelConfig) -> list[Example]:
    sequences = list(sequences) if isinstance(sequences, Iterable) else [sequences]
    for sequence in sequences:
        if not isinstance(sequence, Sequence):
            raise QarlError(f"rollouts holds {sequence!r:.60}. Give a flat list of what `policy.generate` returned.")
    try:
        advantages = list(advantages)
    except TypeError:
        raise QarlError(f"advantages cannot be {advantages!r:.60}. Give one for each rollout.") from None
    if len(advantages) != len(sequences):
        raise QarlError(
            f"there are {len(sequences)} rollouts and {len(advantages)} advantages. Give one for each rollout: "
            "flatten a [groups, samples] tensor first."
        )
    examples = []
    for index, (sequence, advantage) in enumerate(zip(sequences, advantages, strict=True)):
        try:
            examples.append(_example(sequence, advantage, config))
        except QarlError as error:
            raise QarlError(f"rollout {index}: {error}") from None
    return examples


def padded(rows: Iterable[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True)


def loss_arguments(examples: list[Example], logprobs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The five arguments of a loss: the log-probs, the old ones, the sampler's, the advantages and the mask."""
    old_logprobs, rollout_logprobs = [], []
    for example, present in zip(examples, logprobs, strict=True):
        old = present.detach() if example.old_logprobs is None else example.old_logprobs
        old_logprobs.append(old)
        rollout_logprobs.append(old if example.rollout_logprobs is None else example.rollout_logprobs)
    mask = padded(example.mask for example in examples)
    return padded(logprobs), padded(old_logprobs), padded(rollout_logprobs), _stacked_advantages(examples), mask


def _stacked_advantages(examples: list[Example]) -> Tensor:
    """`[responses]`, or padded `[responses, tokens]` if any example has one for each token."""
    if all(example.advantage.ndim == 0 for example in examples):
        return torch.stack([example.advantage for example in examples])
    return padded(example.advantage.expand(len(example.token_ids)) for example in examples)


def _example(sequence: Sequence, advantage: Any, config: ModelConfig) -> Example:
    length = len(sequence.token_ids)
    if not length:
        raise QarlError("it has no response tokens. Leave it out.")
    config.check_tokens(sequence.prompt_ids, length)
    config.check_tokens(sequence.token_ids)
    if len(sequence.mask) != length:
        raise QarlError(f"it has {length} tokens and a mask of {len(sequence.mask)}. Give one value for each token.")

    mask = torch.as_tensor(sequence.mask, dtype=torch.bool)
    example = Example(sequence.prompt_ids, sequence.token_ids, mask, _advantage(advantage, length))
    example.max_new_tokens = length
    if isinstance(sequence, Rollout):
        if len(sequence.logprobs) != length:
            raise QarlError(f"it has {length} tokens and {len(sequence.logprobs)} log-probs. Give one for each token.")
        example.temperature = sequence.temperature
        example.max_new_tokens = sequence.max_new_tokens or length
        example.rollout_logprobs = torch.as_tensor(sequence.logprobs).detach().cpu()
        example.version = sequence.version
        example.top = sequence.top
    return example


def _advantage(value: Any, length: int) -> Tensor:
    try:
        advantage = torch.as_tensor(value).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise QarlError(f"its advantage cannot be {value!r:.60}. Give a number, or one for each token.") from None
    # A row of a padded [responses, tokens] tensor is longer than its response, and is zero past the end.
    if advantage.ndim == 1 and not advantage[length:].any():
        advantage = advantage[:length]
    if advantage.shape not in ((), (length,)):
        raise QarlError(
            f"it has {length} tokens, and an advantage of shape {list(advantage.shape)}. "
            "Give a number, or one for each token with any padding set to 0."
        )
    if not advantage.isfinite().all():
        raise QarlError("its advantage is NaN or infinite. Give 0 to a response that has no reward.")
    return advantage
