"""Flat batches of tokens, with no padding, and where their keys and recurrent states lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qarl.records import PAGE_SIZE, Segment, pages_for


class Span(NamedTuple):
    """A segment, as the recurrent layers see it."""

    first_row: int
    length: int
    state_from: int
    """A slot of 0 or below reads as zeros."""
    state_to: int
    """Slot 0 is not written."""
    of_prompt: bool
    """Prompts' segments run first, and then the others. In each round, only its own segment may use a written slot."""

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.length)


@dataclass(frozen=True)
class TokenBatch:
    tokens: Tensor
    """int64 [tokens]."""
    layout: Tensor
    """int32 [tokens, 3]: each token's position in its sequence, slot in the cache, and segment."""
    tables: Tensor
    """int32 [segments, 1 + pages]: each segment's prompt length, then its pages."""
    spans: Tensor
    """int32 [segments, 5]: each segment's `Span`."""
    has_prompts: bool
    """Whether any span is of a prompt. None is in a recorded step."""
    groups: tuple[tuple[int, ...], ...] = ()
    """For the backward: the lengths of each whole prompt and of the responses that follow it."""

    @staticmethod
    def of(
        segments: Sequence[Segment], device: torch.device, groups: tuple[tuple[int, ...], ...] = (), most_pages: int = 0
    ) -> "TokenBatch":
        """`most_pages` fixes the width of `tables`, which otherwise just holds the longest segment."""
        width = 1 + (most_pages or max(len(segment.pages) for segment in segments))
        tables = np.zeros((len(segments), width), np.int32)
        tokens: list[int] = []
        layout: list[int] = []
        spans = []
        for index, segment in enumerate(segments):
            of_prompt = segment.start < segment.prompt_length
            spans.append(Span(len(tokens), len(segment.tokens), segment.state_from, segment.state_to, of_prompt))
            tables[index, : 1 + len(segment.pages)] = [segment.prompt_length, *segment.pages]
            tokens += segment.tokens
            # A response starts a new page, which leaves a gap after the prompt.
            gap = pages_for(segment.prompt_length) * PAGE_SIZE - segment.prompt_length
            for position in range(segment.start, segment.start + len(segment.tokens)):
                place = position if position < segment.prompt_length else position + gap
                page, slot = divmod(place, PAGE_SIZE)
                layout += (position, segment.pages[page] * PAGE_SIZE + slot, index)
        return TokenBatch(
            tokens=torch.from_numpy(np.array(tokens, np.int64)).to(device),
            layout=torch.from_numpy(np.array(layout, np.int32).reshape(-1, 3)).to(device),
            tables=torch.from_numpy(tables).to(device),
            spans=torch.from_numpy(np.array(spans, np.int32)).to(device),
            has_prompts=any(span.of_prompt for span in spans),
            groups=groups,
        )

    def decode_layouts(self, num_steps: int) -> Tensor:
        """int32 [steps, tokens, 3]: `layout` for this batch of one response token a segment, and for its next steps."""
        positions = self.layout[:, 0] + torch.arange(num_steps, device=self.layout.device)[:, None]
        prompt_lengths, pages = self.tables[:, 0], self.tables[:, 1:]
        places = positions + -prompt_lengths % PAGE_SIZE
        segments = self.layout[:, 2].expand_as(places)
        slots = pages[segments, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        return torch.stack([positions, slots, segments], dim=2).int()

    def continue_states(self) -> None:
        """Let each segment's next step start from the state that its last one left."""
        _, _, state_from, state_to, _ = self.spans.unbind(1)
        state_from.copy_(state_to)

    def copy_(self, other: "TokenBatch") -> None:
        """Take the values of a batch of the same shape, keeping these buffers."""
        self.tokens.copy_(other.tokens)
        self.layout.copy_(other.layout)
        self.tables.copy_(other.tables)
        self.spans.copy_(other.spans)
