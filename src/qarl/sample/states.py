"""The slots of a recurrent model's states, and which span holds each.

A response forks its prompt's state: its first forward reads the prompt's slot and writes its own. After that the
prompt's slot only saves work for a response that joins later or was evicted, so it goes first when slots run out.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from qarl.sample.spans import Prompt, Response, Span


class StateSlots:
    def __init__(self, num_states: int) -> None:
        """The slots are numbered from 1, since slot 0 takes the states that nobody needs."""
        self.num_states = num_states
        self.free = list(range(num_states, 0, -1))
        self._prompts: dict[Prompt, None] = {}
        """Those that hold a slot, earliest first."""
        self._forked: set[Prompt] = set()
        """Those whose slots the next forward, or one after it, must read."""

    def start_batch(self, running: Iterable[Response]) -> None:
        self._forked = {response.prompt for response in running if response.num_cached == 0}

    def victims_for(self, response: Response, idle: Iterable[Span]) -> list[Span] | None:
        """The spans that must give up their slots so that a response can run. None if it has to wait."""
        shortage = max(0, len(_spans_without_slots(response)) - len(self.free))
        victims = list(islice(self._can_give_up(response, idle), shortage))
        return victims if len(victims) == shortage else None

    def assign(self, response: Response) -> None:
        """Give a response its slot, and its prompt one if that is needed. There must be enough free."""
        for span in _spans_without_slots(response):
            span.state = self.free.pop()
            if isinstance(span, Prompt):
                self._prompts[span] = None
        if response.num_cached == 0:
            self._forked.add(response.prompt)

    def release(self, span: Span) -> None:
        """Free a span's slot. A state cannot be made from pages, so its tokens must be computed again."""
        if not span.state:
            return
        self.free.append(span.state)
        span.state = 0
        span.num_cached = 0
        if isinstance(span, Prompt):
            del self._prompts[span]
            self._forked.discard(span)

    def _can_give_up(self, response: Response, idle: Iterable[Span]) -> Iterator[Span]:
        for prompt in self._prompts:
            if prompt not in self._forked and prompt is not response.prompt:
                yield prompt
        # A prompt that is being forked will soon be done with its slot. Waiting costs less than a history does.
        if self._forked:
            return
        for span in idle:
            if isinstance(span, Response) and span.state and span is not response:
                yield span


def _spans_without_slots(response: Response) -> list[Span]:
    """Those that need a slot before the response can run."""
    spans: list[Span] = [response]
    if response.num_cached == 0 and response.prompt.tokens:
        spans.append(response.prompt)
    return [span for span in spans if not span.state]
