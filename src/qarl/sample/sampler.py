"""What the training loop asks of whatever generates its rollouts."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from qarl.records import Problem, Rollout
from qarl.sample.sampling import Sampling


class Sampler(Protocol):
    exact: bool
    """Whether its log-probs should equal those of an aligned learner in every bit."""

    def load(self, version: int) -> None:
        """Serve the model's present weights from now on. Every rank calls this, before any rollout of them."""

    def stream(
        self, prompts: list[list[int]], sampling: Sampling, problems: Sequence[Problem] = ()
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Each prompt's index and rollouts, in any order. Only episodes need the prompts' `problems`."""

    def close(self) -> None: ...
