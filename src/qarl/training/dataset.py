"""The training problems, batch by batch."""

from dataclasses import dataclass

from qarl.data.order import take
from qarl.data.turns import EncodedConversation
from qarl.distributed.ranks import Ranks
from qarl.evaluate.grading import Encoded
from qarl.records import Problem, Sequence
from qarl.sample.sampling import Sampling


@dataclass(frozen=True)
class Batch:
    problems: list[Problem]
    """Those of all ranks."""
    own_problems: list[Problem]
    """This rank's share."""
    prompts: list[list[int]]
    """The token ids of `own_problems`."""
    sampling: Sampling
    """With the random streams that belong to those prompts."""


class Dataset:
    def __init__(self, problems: Encoded, batch_size: int, sampling: Sampling, ranks: Ranks) -> None:
        self.problems = problems
        self.cursor = 0
        """How many problems have been used. It is all that resuming needs."""
        self._batch_size = batch_size
        self._sampling = sampling
        self._share = ranks.share(batch_size)
        self._step = 0
        self._step_start = 0

    def next_batch(self, step: int) -> Batch:
        if step != self._step:
            self._step, self._step_start = step, self.cursor
        order = take(len(self.problems), self._sampling.seed, self.cursor, self._batch_size)
        problems = [self.problems[index][0] for index in order]
        prompts = [self.problems[index][1] for index in order]
        # A response's random stream is keyed by its prompt's place in the step, whichever rank samples it.
        first_prompt = self.cursor - self._step_start + self._share.start
        sampling = self._sampling.model_copy(update={"step": step, "first_prompt": first_prompt})
        self.cursor += self._batch_size
        return Batch(problems, problems[self._share], prompts[self._share], sampling)


class Conversations:
    """The same for `--objective sft`. Every rank takes the whole batch, and the learner shares it out."""

    def __init__(self, conversations: list[EncodedConversation], batch_size: int, seed: int) -> None:
        self.problems = [(each, each.sequences[0].prompt_ids) for each in conversations]
        self.cursor = 0
        self._batch_size = batch_size
        self._seed = seed

    def next_batch(self) -> list[Sequence]:
        sequences = []
        for index in take(len(self.problems), self._seed, self.cursor, self._batch_size):
            conversation, _ = self.problems[index]
            sequences += conversation.sequences
        self.cursor += self._batch_size
        return sequences
