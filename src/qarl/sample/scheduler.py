"""Continuous batching over a pool of cache pages. It deals in lists of ids and holds no tensors.

Responses run in the order they were added, and those with the same prompt share its pages. When pages run out, idle
ones are taken first. Then the latest running response is preempted, so the earliest always makes progress. Tokens that
lose their pages are computed again when they are next needed.

With a recurrent model, a response also needs a slot for its state before it is admitted. It never needs a second, so
nobody is preempted for slots.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from qarl.records import PAGE_SIZE, Segment, pages_for
from qarl.sample.spans import Prompt, Response, Span
from qarl.sample.states import StateSlots


@dataclass
class Batch:
    """What one forward computes."""

    segments: list[Segment] = field(default_factory=list)
    num_tokens: int = 0
    rows: dict[Response, int] = field(default_factory=dict)
    """The responses that get a new token, each with the row of the forward that predicts it."""

    @property
    def is_decode(self) -> bool:
        """Whether every segment is the last token of a response."""
        has_prompt = any(segment.start < segment.prompt_length for segment in self.segments)
        return len(self.rows) == self.num_tokens and not has_prompt


class Scheduler:
    def __init__(self, num_pages: int, max_responses: int, max_tokens: int, num_states: int = 0) -> None:
        """One forward has at most `max_responses` responses and `max_tokens` tokens.

        A recurrent model needs `num_states` of at least 2: a prompt's and a response's.
        """
        self.max_responses = max_responses
        self.max_tokens = max_tokens
        self.free_pages = list(reversed(range(num_pages)))
        self.states = StateSlots(num_states) if num_states else None
        self.prompts: dict[tuple[int, ...], Prompt] = {}
        # These three are ordered sets, earliest first.
        self.waiting: OrderedDict[Response, None] = OrderedDict()
        self.running: dict[Response, None] = {}
        self.idle: OrderedDict[Span, None] = OrderedDict()
        """Spans whose pages no running response reads."""
        self.preemptions = 0

    def add(self, prompt_ids: list[int]) -> Response:
        """Queue a new response."""
        if self.states:
            # A state cannot be rewound by a token. So it is shared before the prompt's last, which each response runs.
            prompt = self._find_prompt(prompt_ids[:-1])
            response = Response(prompt_ids[-1:], prompt=prompt, num_borrowed=1)
        else:
            prompt = self._find_prompt(prompt_ids)
            # If the whole prompt is cached, its last token must run again to predict the newcomer's first.
            prompt.num_cached = min(prompt.num_cached, len(prompt_ids) - 1)
            response = Response([], prompt=prompt)
            prompt.unstarted[response] = None
        prompt.num_responses += 1
        self.waiting[response] = None
        return response

    def pause(self, response: Response) -> None:
        """Stop scheduling a response. It keeps its pages and its state until others need them."""
        self.waiting.pop(response, None)
        if response not in self.running:
            return
        del self.running[response]
        self.idle[response] = None
        response.prompt.num_running -= 1
        if response.prompt.num_running == 0:
            self.idle[response.prompt] = None

    def resume(self, response: Response) -> None:
        """Queue a paused response at the front, so that those which wait do not take its pages first."""
        self.waiting[response] = None
        self.waiting.move_to_end(response, last=False)

    def remove(self, response: Response) -> None:
        """Forget a response and free its pages and its state. Its prompt goes with the last response to it."""
        self.pause(response)
        self._evict(response)
        prompt = response.prompt
        prompt.unstarted.pop(response, None)
        prompt.num_responses -= 1
        if prompt.num_responses == 0:
            self._evict(prompt)
            del self.prompts[tuple(prompt.tokens)]

    def schedule(self) -> Batch:
        """The next forward. It is empty only if no response is waiting or running."""
        batch = Batch()
        preemptions_before = self.preemptions
        if self.states:
            self.states.start_batch(self.running)
        for response in list(self.running):
            if batch.num_tokens < self.max_tokens and self._reserve(response):
                self._extend(batch, response)
        if self.preemptions > preemptions_before:
            return batch
        while batch.num_tokens < self.max_tokens and self._has_room_for_next():
            response = self._admit_next()
            self._reserve(response)
            self._extend(batch, response)
        return batch

    def reserve_steps(self, batch: Batch, num_steps: int) -> int:
        """Add pages to a decode batch, so that it can take several steps. Gives how many it has room for.

        Nobody is preempted for them.
        """
        for response, segment in zip(batch.rows, batch.segments, strict=True):
            # The token that the last step draws is not cached.
            wanted_pages = pages_for(len(response.tokens) + num_steps - 1)
            while len(response.pages) < wanted_pages and self._find_free_page():
                page = self.free_pages.pop()
                response.pages.append(page)
                segment.pages.append(page)
            free_slots = len(response.pages) * PAGE_SIZE - len(response.tokens)
            num_steps = min(num_steps, 1 + free_slots)
        return num_steps

    def _find_prompt(self, tokens: list[int]) -> Prompt:
        key = tuple(tokens)
        if key not in self.prompts:
            self.prompts[key] = Prompt(list(tokens))
        return self.prompts[key]

    def _has_room_for_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_responses:
            return False
        response = next(iter(self.waiting))
        if self.states and self.states.victims_for(response, self.idle) is None:
            return False
        own_spans = (response.prompt, response)
        # Leave each running response a page to grow into, or the newcomer would soon be preempted.
        needed = response.prompt.missing_pages + response.missing_pages + len(self.running)
        if needed <= len(self.free_pages):
            return True
        idle_pages = sum(len(span.pages) for span in self.idle if span not in own_spans)
        return needed <= len(self.free_pages) + idle_pages

    def _admit_next(self) -> Response:
        response, _ = self.waiting.popitem(last=False)
        self.running[response] = None
        response.prompt.num_running += 1
        self.idle.pop(response, None)
        self.idle.pop(response.prompt, None)
        if self.states:
            for victim in self.states.victims_for(response, self.idle) or []:
                if isinstance(victim, Prompt):
                    self.states.release(victim)  # Its responses go on reading its pages.
                else:
                    self._evict(victim)
            self.states.assign(response)
        return response

    def _reserve(self, response: Response) -> bool:
        """Get pages for all of a response and its prompt. False if the response is preempted, or just was."""
        for span in (response.prompt, response):
            while span.missing_pages and response in self.running:
                if self._find_free_page():
                    span.pages.append(self.free_pages.pop())
                else:
                    self._preempt_latest()
        return response in self.running

    def _find_free_page(self) -> bool:
        """Whether there is a free page, after evicting as many idle spans as that takes."""
        while not self.free_pages and self.idle:
            self._evict(next(iter(self.idle)))
        return bool(self.free_pages)

    def _preempt_latest(self) -> None:
        latest = next(reversed(self.running))
        self.pause(latest)
        self.resume(latest)
        self.preemptions += 1

    def _evict(self, span: Span) -> None:
        self.idle.pop(span, None)
        self.free_pages += span.pages
        span.pages = []
        span.num_cached = 0
        if self.states:
            self.states.release(span)

    def _extend(self, batch: Batch, response: Response) -> None:
        """Add what is not cached of the prompt and then of the response, as far as the batch has room."""
        prompt = response.prompt
        prompt_length = len(prompt.tokens)
        # A response with a state of its own reads only the prompt's pages, which outlast the prompt's state.
        has_own_state = response.state and response.num_cached
        if prompt.num_cached < prompt_length and not has_own_state:
            start, state_from = prompt.num_cached, _cached_state(prompt)
            tokens = self._take(batch, prompt)
            batch.segments.append(Segment(tokens, start, prompt_length, prompt.pages, state_from, prompt.state))
            if prompt.num_cached == prompt_length:
                batch.rows.update(dict.fromkeys(prompt.unstarted, batch.num_tokens - 1))
                prompt.unstarted.clear()

        start = prompt_length + response.num_cached
        state_from = _cached_state(response if has_own_state else prompt)
        if tokens := self._take(batch, response):
            pages = prompt.pages + response.pages
            batch.segments.append(Segment(tokens, start, prompt_length, pages, state_from, response.state))
            if response.num_cached == len(response.tokens):
                batch.rows[response] = batch.num_tokens - 1

    def _take(self, batch: Batch, span: Span) -> list[int]:
        """The span's next uncached tokens that fit in the batch. They now count as cached."""
        room = self.max_tokens - batch.num_tokens
        tokens = span.tokens[span.num_cached : span.num_cached + room]
        span.num_cached += len(tokens)
        batch.num_tokens += len(tokens)
        return tokens


def _cached_state(span: Span) -> int:
    """The slot to go on from after a span's cached tokens, or -1 to start from zeros."""
    return span.state if span.state and span.num_cached else -1
