"""Padding-free micro-batches, in which a prompt is stored and computed once for all its responses."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.kernels.batch import TokenBatch
from qarl.model.transformer import Transformer
from qarl.records import Segment, pages_for


class Tokens(Protocol):
    @property
    def prompt_ids(self) -> list[int]: ...
    @property
    def token_ids(self) -> list[int]: ...


def own_share(responses: Sequence[Tokens], ranks: Ranks, count_prompts: bool = True) -> list[int]:
    """The indices of this rank's run of `responses`. The ranks' runs have about equal numbers of tokens."""
    costs = token_costs(responses, count_prompts)
    own_tokens = ranks.share(sum(costs))
    share = []
    start = 0
    for index, cost in enumerate(costs):
        if own_tokens.start <= start < own_tokens.stop:
            share.append(index)
        start += cost
    return share


def token_costs(responses: Sequence[Tokens], count_prompts: bool = True) -> list[int]:
    """The tokens that each response adds to a batch: its own, and its prompt's if it is the first to have that."""
    costs = []
    last_prompt = None
    for response in responses:
        adds_prompt = count_prompts and response.prompt_ids != last_prompt
        costs.append(len(response.token_ids) + (len(response.prompt_ids) if adds_prompt else 0))
        last_prompt = response.prompt_ids
    return costs


def micro_batches(responses: Sequence[Tokens], indices: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Split `indices`, in order. A response that is longer than `most_tokens` goes alone."""
    batch: list[int] = []
    size = 0
    for prompt, members in groupby(indices, key=lambda index: responses[index].prompt_ids):
        first, *others = group = list(members)
        # A group is split, and its prompt computed twice, only if no micro-batch could hold it.
        group_size = len(prompt) + _count_tokens(responses, group)
        first_size = len(prompt) + len(responses[first].token_ids)
        needed = group_size if group_size <= most_tokens else first_size
        if batch and size + needed > most_tokens:
            yield batch
            batch, size = [], 0
        batch.append(first)
        size += first_size

        for index in others:
            length = len(responses[index].token_ids)
            if size + length > most_tokens:
                yield batch
                batch, size = [], len(prompt)
            batch.append(index)
            size += length
    if batch:
        yield batch


def response_logprobs(
    model: Transformer, responses: Sequence[Tokens], temperature: float, recompute: bool = False
) -> list[Tensor]:
    """The training forward: each response's log-probs, with gradients if they are on."""
    hidden = response_states(model, responses, recompute)
    targets = response_tokens(responses, hidden.device)
    logprobs = model.logprobs(hidden, targets, temperature).cpu()
    return list(logprobs.split([len(response.token_ids) for response in responses]))


def response_states(model: Transformer, responses: Sequence[Tokens], recompute: bool = False) -> Tensor:
    """The training forward, up to the head: for each response token, the row that predicts it."""
    segments = []
    groups: list[tuple[int, ...]] = []
    rows = []
    num_tokens = num_pages = 0

    def allocate(length: int) -> list[int]:
        """Make room for a segment in the batch, and give its pages in the cache."""
        nonlocal num_tokens, num_pages
        first_page = num_pages
        num_tokens += length
        num_pages += pages_for(length)
        return list(range(first_page, num_pages))

    for prompt, members in groupby(responses, key=lambda response: response.prompt_ids):
        prompt_pages = allocate(len(prompt))
        # Only a prompt's recurrent state is read again. Those of responses go to slot 0.
        prompt_state = 1 + len(groups)
        segments.append(Segment(prompt, 0, len(prompt), prompt_pages, state_to=prompt_state))
        last_prompt_row = num_tokens - 1
        lengths = [len(prompt)]
        for response in members:
            # The prompt's last row predicts the first token. The last token predicts nothing, so it is not run.
            inputs = response.token_ids[:-1]
            rows += [last_prompt_row, *range(num_tokens, num_tokens + len(inputs))]
            pages = prompt_pages + allocate(len(inputs))
            segments.append(Segment(inputs, len(prompt), len(prompt), pages, state_from=prompt_state))
            lengths.append(len(inputs))
        groups.append(tuple(lengths))

    device = model.kernels.device
    batch = TokenBatch.of(segments, device, tuple(groups))
    caches = model.scratch_caches(num_pages, 1 + len(groups))
    return model.forward(batch, caches, torch.tensor(rows, device=device), recompute)


def response_tokens(responses: Sequence[Tokens], device: torch.device) -> Tensor:
    """All the responses' tokens, end to end."""
    tokens = []
    for response in responses:
        tokens += response.token_ids
    return torch.tensor(tokens, device=device)


def _count_tokens(responses: Sequence[Tokens], indices: Sequence[int]) -> int:
    return sum(len(responses[index].token_ids) for index in indices)
