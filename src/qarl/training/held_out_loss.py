"""Evaluation under `--objective sft`: the loss on held-out conversations. It stands in for `Evaluator`."""

from statistics import fmean

from qarl.data.turns import EncodedConversation
from qarl.learn.examples import make_examples
from qarl.learn.passes import Passes
from qarl.run.logs import Row
from qarl.training.clock import Clock


class HeldOutLoss:
    def __init__(self, passes: Passes, sets: dict[str, list[EncodedConversation]], every: int) -> None:
        self.sets = sets
        self.examples: dict[str, list[Row]] = {}
        """Always empty, since nothing is sampled."""
        self._passes = passes
        self._every = every

    def is_due(self, step: int, last_step: int) -> bool:
        on_schedule = self._every > 0 and step % self._every == 0
        return bool(self.sets) and (on_schedule or step == last_step)

    def has_covered(self, metrics: Row) -> bool:
        return all(f"eval/{name}/loss" in metrics for name in self.sets)

    def score(self, metrics: Row) -> float | None:
        """What the best checkpoint is chosen by. Higher is better."""
        losses = [metrics.get(f"eval/{name}/loss") for name in self.sets]
        known = [loss for loss in losses if loss is not None]
        return -fmean(known) if known else None

    def evaluate(self, step: int) -> Row:
        clock = Clock()
        metrics: Row = {}
        for name, conversations in self.sets.items():
            with clock.timing("eval"):
                metrics[f"eval/{name}/loss"] = self._loss(conversations)
            metrics[f"eval/{name}/problems"] = len(conversations)
        return metrics | clock.metrics

    def _loss(self, conversations: list[EncodedConversation]) -> float:
        """The quantized policy's cross-entropy, in nats for each of the assistant's tokens."""
        state = self._passes.state
        sequences = [sequence for conversation in conversations for sequence in conversation.sequences]
        examples = make_examples(sequences, [1.0] * len(sequences), state.folder.config)
        total = 0.0
        for example, logprobs in zip(examples, self._passes.score(state.sampler_model(), examples), strict=True):
            total -= logprobs[example.mask].double().sum().item()
        return total / sum(example.num_trained_tokens for example in examples)
