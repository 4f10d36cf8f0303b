"""Continuous batching over a pool of cache pages. It deals in lists of ids and holds no tensors.

Streams run in the order they were given. When pages run out, the latest running stream gives up its own and is
computed again later, so the earliest always makes progress.
"""

from collections import deque
from dataclasses import dataclass, field

from qarl.records import Segment, pages_for


@dataclass(eq=False)
class Stream:
    """A prompt, or one response to it."""

    tokens: list[int]
    prompt: "Stream | None" = None
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    """How many of the tokens have their keys in `pages`."""
    unfinished: int = 0
    """Of a prompt: the responses that still need it."""
    done: bool = False


class Scheduler:
    def __init__(self, streams: list[Stream], pages: int, most_responses: int, most_tokens: int) -> None:
        """Each prompt in `streams` is followed by its responses."""
        self.waiting = deque(streams)
        self.running: list[Stream] = []
        self.free = list(range(pages - 1, -1, -1))
        self.most_responses, self.most_tokens = most_responses, most_tokens
        self.preemptions = 0

    def step(self) -> list[tuple[Stream, Segment]]:
        """What the next forward computes. Empty when everything is done."""
        self.running = [stream for stream in self.running if not stream.done]
        responses = sum(stream.prompt is not None for stream in self.running)
        work: list[tuple[Stream, Segment]] = []
        budget, index, preemptions = self.most_tokens, 0, self.preemptions
        while budget:
            if index == len(self.running):
                full = self.preemptions > preemptions or responses >= self.most_responses
                if full or not self._admit(responses):
                    break
                responses += self.running[-1].prompt is not None
            stream = self.running[index]
            if not self._reserve(stream):
                break
            index += 1
            if count := min(budget, len(stream.tokens) - stream.cached):
                work.append((stream, self._advance(stream, count)))
                budget -= count
        return work

    def finish(self, stream: Stream) -> None:
        stream.done = True
        self._release(stream)
        if stream.prompt:
            stream.prompt.unfinished -= 1
            if not stream.prompt.unfinished:
                self.finish(stream.prompt)

    def _admit(self, responses: int) -> bool:
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting:
            return False
        # Leave each running response a page to grow into, or the newcomer would soon be preempted.
        if len(self.free) < pages_for(len(self.waiting[0].tokens)) + responses:
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, stream: Stream) -> bool:
        """Give the stream pages for all its tokens. False if it was itself the one to be preempted."""
        while len(stream.pages) < pages_for(len(stream.tokens)):
            if self.free:
                stream.pages.append(self.free.pop())
                continue
            latest = self.running.pop()
            self._release(latest)
            self.waiting.appendleft(latest)
            self.preemptions += 1
            if latest is stream:
                return False
        return True

    def _release(self, stream: Stream) -> None:
        self.free += stream.pages
        stream.pages, stream.cached = [], 0

    @staticmethod
    def _advance(stream: Stream, count: int) -> Segment:
        start, prompt = stream.cached, stream.prompt
        stream.cached += count
        tokens = stream.tokens[start : stream.cached]
        if prompt is None:
            return Segment(tokens, start, len(stream.tokens), stream.pages)
        return Segment(tokens, len(prompt.tokens) + start, len(prompt.tokens), prompt.pages + stream.pages)
