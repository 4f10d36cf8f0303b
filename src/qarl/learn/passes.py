"""Forward and backward passes over a list of examples, in micro-batches, with each rank taking its share."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.learn.centering import logprobs_with_top
from qarl.learn.examples import Example
from qarl.learn.settings import UpdateSettings
from qarl.learn.state import LearnerState
from qarl.model.packing import micro_batches, own_share, response_logprobs, token_costs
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

    def forward(self, model: Transformer, batch: list[Example], with_top: bool = False) -> list[Tensor]:
        """One micro-batch's log-probs, with gradients if they are on. For `with_top`, see `logprobs_with_top`."""
        equals = self.group_equals(batch)
        firsts = list(equals)
        logprobs_of = logprobs_with_top if with_top else response_logprobs
        logprobs = logprobs_of(model, firsts, batch[0].temperature, self.settings.recompute_activations)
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
            top_ids = example.top.token_ids.numpy().tobytes() if example.top else None
            inputs = (tuple(example.prompt_ids), tuple(example.token_ids), example.temperature, top_ids)
            groups.setdefault(inputs, []).append(example)
        return {group[0]: group for group in groups.values()}

    @torch.no_grad()
    def score(self, model: Transformer, examples: list[Example], with_top: bool = False) -> list[Tensor]:
        """Every example's log-probs, on every rank, with no gradient."""
        own: dict[Example, Tensor] = {}
        for batch in self._own_batches(examples):
            own.update(zip(batch, self.forward(model, batch, with_top), strict=True))
        everyones = self.gather(examples, own)
        return [everyones[example] for example in examples]

    @torch.enable_grad()
    def backward(self, examples: list[Example], loss_of: Callable[[list[Example]], Tensor | None]) -> None:
        """Add the gradient of each micro-batch's loss, unless that is None."""
        losses = (loss for loss in map(loss_of, self._own_batches(examples)) if loss is not None)
        has_begun = False
        with self.state.adding_gradient():
            try:
                for backward in self._backwards(losses):
                    has_begun = self.state.has_gradient = True
                    backward()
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

    def _backwards(self, losses: Iterator[Tensor]) -> Iterator[Callable[[], None]]:
        """This rank's backwards, and its part in the other ranks' sums."""
        store = self.state.masters.store
        if store.holds_back:
            has_any = False
            for loss in losses:
                has_any = True
                yield loss.backward
            if self.ranks.any(has_any):
                yield store.sync
        else:
            # Each backward sums gradients across ranks, so all take part for as long as any has one to run.
            while self.ranks.any((next_loss := next(losses, None)) is not None):
                yield store.sync if next_loss is None else next_loss.backward

    def _own_batches(self, examples: list[Example]) -> Iterator[list[Example]]:
        """This rank's micro-batches. Each has a single temperature, and equal examples go together."""
        equals = self.group_equals(examples)
        firsts = list(equals)
        balances = self.ranks.size > 1 and self.settings.backward == "auto"
        by_temperature: dict[float, list[int]] = {}
        for index in own_share(firsts, self.ranks, count_prompts=balances):
            by_temperature.setdefault(firsts[index].temperature, []).append(index)
        batches = []
        for indices in by_temperature.values():
            for batch in micro_batches(firsts, indices, self.settings.micro_batch_tokens):
                batches.append([firsts[index] for index in batch])
        if balances:
            # Largest first, so that ranks that sum after every micro-batch run ones of about the same size together.
            batches.sort(key=lambda batch: sum(token_costs(batch)), reverse=True)
        for members in batches:
            yield [example for first in members for example in equals[first]]
