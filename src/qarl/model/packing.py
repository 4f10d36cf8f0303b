"""Padding-free micro-batches, in which a prompt is stored and computed once for all its responses."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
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


def own_share(responses: Sequence[Tokens], indices: Sequence[int], ranks: Ranks) -> list[int]:
    """This rank's run of `indices`. The runs have about equal numbers of tokens."""
    lengths = [len(responses[index].token_ids) for index in indices]
    share = ranks.share(sum(lengths))
    starts = accumulate(lengths, initial=0)
    return [index for index, start in zip(indices, starts, strict=False) if share.start <= start < share.stop]


def micro_batches(responses: Sequence[Tokens], indices: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Split `indices`, in order. A response that is longer than `most_tokens` goes alone."""
    batch: list[int] = []
    size = 0
    for _, members in groupby(indices, key=lambda index: responses[index].prompt_ids):
        group = list(members)
        prompt = len(responses[group[0]].prompt_ids)
        whole = prompt + sum(len(responses[index].token_ids) for index in group)
        for index in group:
            starts = index == group[0]
            length = len(responses[index].token_ids) + (prompt if starts else 0)
            # A group is split, and its prompt computed twice, only if no micro-batch could hold it.
            if batch and size + (whole if starts and whole <= most_tokens else length) > most_tokens:
                yield batch
                batch, size = [], 0 if starts else prompt
            batch.append(index)
            size += length
    if batch:
        yield batch


def response_states(model: Transformer, responses: Sequence[Tokens], recompute: bool = False) -> Tensor:
    """The training forward, up to the head: one row for each response token, the row that predicts it."""
    segments, groups, rows = [], [], []
    tokens = pages = 0

    def place(count: int) -> list[int]:
        nonlocal tokens, pages
        tokens, pages = tokens + count, pages + pages_for(count)
        return list(range(pages - pages_for(count), pages))

    for prompt, members in groupby(responses, key=lambda response: response.prompt_ids):
        shared = place(len(prompt))
        segments.append(Segment(prompt, 0, len(prompt), shared))
        last, lengths = tokens - 1, [len(prompt)]
        for response in members:
            # The last token predicts nothing, so it is not run.
            inputs = response.token_ids[:-1]
            rows += [last, *range(tokens, tokens + len(inputs))]
            segments.append(Segment(inputs, len(prompt), len(prompt), shared + place(len(inputs))))
            lengths.append(len(inputs))
        groups.append(tuple(lengths))
    device = model.kernels.device
    caches = model.scratch_caches(pages)
    batch = TokenBatch.of(segments, device, tuple(groups))
    return model.forward(batch, caches, torch.tensor(rows, device=device), recompute)


def response_logprobs(
    model: Transformer, responses: Sequence[Tokens], temperature: float, recompute: bool = False
) -> list[Tensor]:
    """The training forward: each response's log-probs, with gradients if they are on."""
    hidden = response_states(model, responses, recompute)
    targets = torch.tensor([token for response in responses for token in response.token_ids], device=hidden.device)
    logprobs = model.logprobs(hidden, targets, temperature).cpu()
    return list(logprobs.split([len(response.token_ids) for response in responses]))
