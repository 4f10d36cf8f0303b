"""The gradient of a user's loss function.

The function is called once, on all the responses, so micro-batching cannot change it however it averages.
That takes two passes: a forward for the log-probs, and then a forward and backward that carries the loss's
gradient to the weights. The kernels give both passes the same bits.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qarl.learn.examples import Example, loss_arguments, padded
from qarl.learn.losses import kl_estimate
from qarl.learn.passes import Outcome, Passes
from qarl.learn.user_functions import NamedFunction

logger = logging.getLogger(__name__)


class UserLoss:
    def __init__(self, function: NamedFunction, kl_coef: float) -> None:
        self.function = function
        self.kl_coef = kl_coef

    def needs(self, example: Example) -> bool:
        return True

    def backward(self, passes: Passes, examples: list[Example]) -> Outcome:
        if not examples:
            return Outcome({}, {})
        model, reference = passes.state.learner_model(), passes.state.reference
        logprobs = passes.score(model, examples)
        reference_logprobs = None if reference is None else padded(passes.score(reference, examples))
        # If the function fails on any rank, all raise here, before any gradient is added.
        gradient, metrics = passes.ranks.on_each(lambda: self._evaluate(examples, logprobs, reference_logprobs))[0]

        gradients = {}
        for example, row in zip(examples, gradient, strict=True):
            if row.any():
                gradients[example] = row[: len(example.token_ids)]

        def loss_of(batch: list[Example]) -> Tensor:
            """Its gradient with respect to the log-probs is that of the user's loss."""
            batch_logprobs = torch.cat(passes.forward(model, batch))
            return batch_logprobs @ torch.cat([gradients[example] for example in batch])

        passes.backward(list(gradients), loss_of)
        return Outcome(dict(zip(examples, logprobs, strict=True)), metrics)

    @torch.enable_grad()
    def _evaluate(
        self, examples: list[Example], values: list[Tensor], reference_logprobs: Tensor | None
    ) -> tuple[Tensor, dict[str, float | None]]:
        """The loss's gradient with respect to the padded log-probs, and its metrics."""
        logprobs, old_logprobs, rollout_logprobs, advantages, mask = loss_arguments(examples, values)
        logprobs.requires_grad_()
        # It gets copies of what is used below, in case it changes them in place.
        result = self.function(logprobs.clone(), old_logprobs, rollout_logprobs, advantages, mask.clone())
        loss, metrics = self._check(result)
        if loss.requires_grad:
            try:
                loss.backward()
            except RuntimeError as error:
                raise self.function.failure(f"returned a loss whose backward failed: {error!s:.300}") from error
        if logprobs.grad is None:
            raise self.function.failure(
                "returned a loss with no gradient. Compute it from `logprobs`, the first argument, without detaching."
            )

        total = loss.item()
        if reference_logprobs is not None:
            penalty = self.kl_coef * _mean_over_responses(kl_estimate(reference_logprobs - logprobs), mask)
            penalty.backward()
            total += penalty.item()
        gradient = logprobs.grad.where(mask, 0)
        if logprobs.isfinite().all() and not gradient.isfinite().all():
            logger.warning("%s has a NaN or infinite gradient at finite log-probs. Check it.", self.function.label)
        return gradient, metrics | {"loss": total}

    def _check(self, result: Any) -> tuple[Tensor, dict[str, float | None]]:
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor):
            raise self.function.failure(
                f"returned {loss!r:.60}, which has no gradient. Return a tensor, alone or with a dict of metrics."
            )
        if loss.ndim:
            raise self.function.failure(
                f"returned a loss of shape {list(loss.shape)}. Return one number: the mean over the responses."
            )
        if not isinstance(metrics, Mapping):
            raise self.function.failure(f"returned {metrics!r:.60} as its metrics. Return a dict of numbers.")
        return loss, {str(name): self._number(name, value) for name, value in metrics.items()}

    def _number(self, name: object, value: Any) -> float | None:
        if isinstance(value, Tensor):
            value = value.detach()
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise self.function.failure(f"returned {value!r:.60} as the metric {name}. Return a number.") from None


def _mean_over_responses(values: Tensor, mask: Tensor) -> Tensor:
    per_response = values.where(mask, 0).sum(-1) / mask.sum(-1).clamp(min=1)
    return per_response.sum() / mask.any(-1).sum().clamp(min=1)
