"""Forward and backward passes over a list of examples, in micro-batches, with each rank taking its share."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.learn.examples import Example
from qarl.learn.settings import UpdateSettings
from qarl.learn.state import LearnerState
from qarl.model.packing import micro_batches, own_share, response_logprobs
from qarl.model.transformer import Transformer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What one `forward_backward` did, on all ranks together."""

    logprobs: dict[Example, Tensor]
    """The learner's log-probs of each example that it ran."""
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class Passes:
    state: LearnerState
    settings: UpdateSettings
    ranks: Ranks

    def forward(self, model: Transformer, batch: list[Example]) -> list[Tensor]:
        """One micro-batch's log-probs, with gradients if they are on."""
        equals = self.group_equals(batch)
        firsts = list(equals)
        logprobs = response_logprobs(model, firsts, batch[0].temperature, self.settings.recompute_activations)
        # Equal examples share one tensor, so autograd adds up their gradients before it goes through the model.
        shared: dict[Example, Tensor] = {}
        for first, values in zip(firsts, logprobs, strict=True):
            shared |= dict.fromkeys(equals[first], values)
        return [shared[example] for example in batch]

    def group_equals(self, examples: list[Example]) -> dict[Example, list[Example]]:
        """The examples that are run, each with all those that take its log-probs: itself and any equal ones."""
        if self.settings.backward == "float":
            return {example: [example] for example in examples}
        groups: dict[object, list[Example]] = {}
        for example in examples:
            inputs = (tuple(example.prompt_ids), tuple(example.token_ids), example.temperature)
            groups.setdefault(inputs, []).append(example)
        return {group[0]: group for group in groups.values()}

    @torch.no_grad()
    def score(self, model: Transformer, examples: list[Example]) -> list[Tensor]:
        """Every example's log-probs, on every rank, with no gradient."""
        own: dict[Example, Tensor] = {}
        for batch in self._own_batches(examples):
            own.update(zip(batch, self.forward(model, batch), strict=True))
        everyones = self.gather(examples, own)
        return [everyones[example] for example in examples]

    @torch.enable_grad()
    def backward(self, examples: list[Example], loss_of: Callable[[list[Example]], Tensor | None]) -> None:
        """Add the gradient of each micro-batch's loss, unless that is None."""
        losses = (loss for loss in map(loss_of, self._own_batches(examples)) if loss is not None)
        has_begun = False
        try:
            # A backward sums gradients across ranks, so all take part for as long as any has one to run.
            while self.ranks.any((loss := next(losses, None)) is not None):
                has_begun = self.state.has_gradient = True
                if loss is None:
                    self.state.masters.idle()
                else:
                    loss.backward()
        except BaseException:
            if has_begun:
                # Part of a gradient cannot be taken back out, and a second try would count that part twice.
                self.state.optimizer.zero_grad()
                self.state.has_gradient = False
                logger.warning("the backward was interrupted, so all gradient since the last update is dropped.")
            raise

    def gather(self, examples: list[Example], own: dict[Example, Tensor]) -> dict[Example, Tensor]:
        """Every rank's results, from each rank's own."""
        # Clone first: pickling a view would send the whole micro-batch's storage to every rank.
        by_index = [(index, own[each].detach().clone()) for index, each in enumerate(examples) if each in own]
        return {examples[index]: value for index, value in self.ranks.join(by_index)}

    def _own_batches(self, examples: list[Example]) -> Iterator[list[Example]]:
        """This rank's micro-batches. Each has a single temperature, and equal examples go together."""
        equals = self.group_equals(examples)
        firsts = list(equals)
        by_temperature: dict[float, list[int]] = {}
        for index in own_share(firsts, range(len(firsts)), self.ranks):
            by_temperature.setdefault(firsts[index].temperature, []).append(index)
        for indices in by_temperature.values():
            for batch in micro_batches(firsts, indices, self.settings.micro_batch_tokens):
                yield [example for index in batch for example in equals[firsts[index]]]
