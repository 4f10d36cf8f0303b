"""What the scheduler keeps of a sequence: a prompt, which several may share, and a response."""

from dataclasses import dataclass, field

from qarl.records import pages_for


@dataclass(eq=False)
class Span:
    """Consecutive tokens, and the pages that hold their keys and values."""

    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    num_cached: int = 0
    state: int = 0
    """The slot of a recurrent model's state after the cached tokens. It is 0 while the span has none."""

    @property
    def missing_pages(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self.pages))


@dataclass(eq=False, kw_only=True)
class Prompt(Span):
    num_responses: int = 0
    """Its responses that are waiting, running or paused."""
    num_running: int = 0
    unstarted: dict["Response", None] = field(default_factory=dict)
    """Its responses that have no token yet. The prompt's last row gives each of them its first."""


@dataclass(eq=False, kw_only=True)
class Response(Span):
    """Everything after a prompt. Whoever runs the forward appends the sampled tokens."""

    prompt: Prompt
    num_borrowed: int = 0
    """How many of its first tokens are the end of the prompt that it was added with."""
