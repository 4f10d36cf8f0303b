"""The updates of one step: forward on the sampler's own codes, the objective, backward, optimizer, requantize."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qarl.distributed.ranks import ALONE, Ranks
from qarl.learn.learner_settings import LearnerSettings
from qarl.learn.mismatch import measure_gap
from qarl.learn.objectives import Losses, Objective, Responses
from qarl.learn.optimizer import Optimizer
from qarl.model.packing import micro_batches, own_share, response_logprobs
from qarl.model.transformer import Transformer
from qarl.model.weights import Source, Weights
from qarl.records import Rollout

logger = logging.getLogger(__name__)

# A forward costs about half a backward. Below this share of useful tokens, running those again alone is cheaper.
_RERUN_BELOW = 0.6


@dataclass
class _Step:
    rollouts: list[Rollout]
    advantages: Tensor
    old: dict[int, Tensor] = field(default_factory=dict)
    """The log-probs before any update. Empty during the first, whose own forward gives them."""
    first: dict[int, Tensor] = field(default_factory=dict)
    outside_band: dict[int, bool] = field(default_factory=dict)


class Learner:
    def __init__(
        self,
        model: Transformer,
        reference: Transformer | None,
        objective: Objective,
        optimizer: Optimizer,
        settings: LearnerSettings,
        temperature: float,
        max_new_tokens: int,
        exact_sampler: bool = True,
        ranks: Ranks = ALONE,
    ) -> None:
        self.model, self.reference, self.objective, self.optimizer = model, reference, objective, optimizer
        self.settings, self.temperature, self.max_new_tokens = settings, temperature, max_new_tokens
        self.ranks = ranks
        self._expects_exact = exact_sampler and settings.learner == "aligned"

    def update(self, rollouts: list[Rollout], advantages: Tensor, number: int) -> dict[str, float | None]:
        """Learn from one step's rollouts, and leave the model requantized. Every rank is given them all."""
        step = _Step(rollouts, advantages)
        wanted = self.objective.learns_from(advantages).tolist()
        gap: dict[str, float] = {}
        norms = []
        for part in torch.arange(len(rollouts)).tensor_split(self.settings.updates_per_step):
            members = part.tolist()
            normalizer = self.objective.normalizer([len(rollouts[i].token_ids) for i in members], self.max_new_tokens)
            trained = [i for i in members if wanted[i]]
            moved = self._accumulate(step, trained, normalizer)
            if trained and not gap:
                step.first = self._from_all(step.first)
                gap = measure_gap(list(step.first.values()), [rollouts[i].logprobs for i in step.first])
                later = [i for i in range(members[-1] + 1, len(rollouts)) if wanted[i]]
                step.old = self._old_logprobs(rollouts, later, gap["max_abs"])
            if moved:
                norms.append(self.optimizer.step(number))
                self.requantize()
        step.outside_band = dict(self.ranks.join(list(step.outside_band.items())))
        applied = [norm for norm in norms if math.isfinite(norm)]
        later_outside = [outside for i, outside in step.outside_band.items() if i not in step.first]
        return {
            "grad_norm": fmean(applied) if applied else None if norms else 0.0,
            "mismatch/max_abs": gap.get("max_abs"),
            "mismatch/kl": gap.get("kl"),
            "band/dropped": fmean(step.outside_band.values()) if step.outside_band else 0.0,
            "band/dropped_later": fmean(later_outside) if later_outside else None,
            "updates/applied": len(applied),
            "updates/skipped": len(norms) - len(applied),
            "tokens/trained": sum(len(rollouts[i].token_ids) for i in step.outside_band),
        }

    def requantize(self) -> None:
        old, masters = self.model.weights, self.model.gradients
        new = Weights.quantize(old.config, old.plan, old.kernels, cast(Source, masters), old.version + 1, self.ranks)
        self.model = Transformer(new, masters)

    def _old_logprobs(self, rollouts: list[Rollout], indices: list[int], gap: float) -> dict[int, Tensor]:
        """The sampler's own, where it was just measured to be exact. Otherwise a forward before the weights move."""
        if gap == 0 and self._expects_exact:
            return {i: rollouts[i].logprobs for i in indices}
        if self._expects_exact:
            self._expects_exact = False
            logger.warning(
                "the learner's log-probs differ from the sampler's by up to %.3g, and should be equal. From now on old "
                "log-probs are recomputed, and the objective's weight corrects the gap. Please report `qarl doctor`.",
                gap,
            )
        old: dict[int, Tensor] = {}
        with torch.no_grad():
            for batch in self._batches(rollouts, indices):
                old |= zip(batch, self._forward(self.model, rollouts, batch), strict=True)
        return self._from_all(old)

    @torch.enable_grad()
    def _accumulate(self, step: _Step, indices: list[int], normalizer: int) -> bool:
        """Add the gradient of one update's responses. False if they have none."""
        batches, sink = self._batches(step.rollouts, indices), self.model.gradients
        assert sink is not None
        moved = False
        while True:
            loss = None
            while loss is None and (batch := next(batches, None)):
                loss = self._useful_loss(step, batch)
            # A backward sums gradients across ranks, so while any rank has one to run, all take part.
            if not self.ranks.any(loss is not None):
                return moved
            moved = True
            if loss is None:
                sink.idle()
            else:
                (loss / normalizer).backward()

    def _useful_loss(self, step: _Step, batch: list[int]) -> Tensor | None:
        """The sum of one micro-batch's losses. None if it has no gradient."""
        losses = self._losses(step, batch)
        step.outside_band |= zip(batch, losses.outside_band.tolist(), strict=True)
        # A NaN ratio lies outside every band. Its backward runs, so that the update is skipped and counted.
        useful = list(compress(batch, (losses.has_gradient | losses.loss.isnan()).tolist()))
        if not useful:
            return None
        tokens = [sum(len(step.rollouts[i].token_ids) for i in members) for members in (useful, batch)]
        if tokens[0] < _RERUN_BELOW * tokens[1]:
            del losses
            losses = self._losses(step, useful)
        return losses.loss.sum()

    def _losses(self, step: _Step, batch: list[int]) -> Losses:
        reference = None
        if self.reference is not None:
            with torch.no_grad():
                reference = _padded(self._forward(self.reference, step.rollouts, batch))
        logprobs = self._forward(self.model, step.rollouts, batch)
        if not step.old:
            step.first |= {i: values.detach() for i, values in zip(batch, logprobs, strict=True)}
        old = _padded([(step.old or step.first)[i] for i in batch])
        sampled = _padded([step.rollouts[i].logprobs for i in batch])
        mask = _padded([torch.ones(len(values), dtype=torch.bool) for values in logprobs])
        return self.objective.losses(
            Responses(_padded(logprobs), old, sampled, step.advantages[batch], mask, reference)
        )

    def _forward(self, model: Transformer, rollouts: list[Rollout], batch: list[int]) -> list[Tensor]:
        responses = [rollouts[i] for i in batch]
        return response_logprobs(model, responses, self.temperature, self.settings.recompute_activations)

    def _batches(self, rollouts: list[Rollout], indices: list[int]) -> Iterator[list[int]]:
        return micro_batches(rollouts, own_share(rollouts, indices, self.ranks), self.settings.micro_batch_tokens)

    def _from_all(self, own: dict[int, Tensor]) -> dict[int, Tensor]:
        # A view would be sent with all of its micro-batch.
        return dict(self.ranks.join([(index, values.clone()) for index, values in own.items()]))


def _padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)
