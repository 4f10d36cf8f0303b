"""The gradient of a built-in objective. Its losses add up over responses, so each micro-batch needs one forward."""

from itertools import compress
from statistics import fmean

import torch
from torch import Tensor

from qarl.learn.centering import expected_score
from qarl.learn.examples import Example, loss_arguments, padded
from qarl.learn.losses import Losses, Responses, compute_losses, learns_from
from qarl.learn.noise import measure_noise
from qarl.learn.objectives import Objective
from qarl.learn.passes import Outcome, Passes

# A forward costs about half a backward. Below this share of useful tokens, running those again alone is cheaper.
RERUN_BELOW = 0.6


class BuiltInLoss:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def needs(self, example: Example) -> bool:
        """False for a response that cannot add to the loss. It is not run, but it counts in the mean."""
        return bool((learns_from(self.objective, example.advantage) & example.mask).any())

    def backward(self, passes: Passes, examples: list[Example]) -> Outcome:
        lengths = [example.num_trained_tokens for example in examples if example.mask.any()]
        max_new_tokens = max((example.max_new_tokens for example in examples), default=0)
        normalizer = self.objective.normalizer(lengths, max_new_tokens)
        trained = [example for example in examples if self.needs(example)]
        noise_kl = 0.0
        if self.objective.band.allows_noise:
            # On the weights that sampled, every ratio is exactly 1, so only later updates need this.
            noise_kl = measure_noise(passes, [example for example in trained if example.old_logprobs is not None])
        logprobs: dict[Example, Tensor] = {}
        values: dict[Example, Tensor] = {}
        outside_band: dict[Example, Tensor] = {}

        def loss_of(batch: list[Example]) -> Tensor | None:
            losses = self._losses(passes, batch, noise_kl, logprobs)
            values.update(zip(batch, losses.loss.detach(), strict=True))
            outside_band.update(zip(batch, losses.outside_band, strict=True))
            # A NaN ratio lies outside every band. Run its backward anyway, so that the update is skipped and counted.
            needs_backward = losses.has_gradient | losses.loss.isnan()
            useful = list(compress(batch, needs_backward.tolist()))
            if not useful:
                return None
            if _tokens_run(passes, useful) < RERUN_BELOW * _tokens_run(passes, batch):
                del losses  # Free its activations before the second forward.
                losses = self._losses(passes, useful, noise_kl, logprobs)
            return losses.loss.sum() / normalizer

        passes.backward(trained, loss_of)
        total = sum(map(float, passes.gather(trained, values).values()))
        dropped = passes.gather(trained, outside_band).values()
        metrics: dict[str, float | None] = {
            "loss": total / normalizer,
            "band/dropped": fmean(map(bool, dropped)) if trained else 0.0,
        }
        return Outcome(passes.gather(trained, logprobs), metrics)

    def _losses(self, passes: Passes, batch: list[Example], noise_kl: float, seen: dict[Example, Tensor]) -> Losses:
        """One micro-batch's losses. Its log-probs are added to `seen`."""
        reference = None
        if passes.state.reference is not None:
            with torch.no_grad():
                reference = padded(passes.forward(passes.state.reference, batch))
        logprobs = passes.forward(passes.state.learner_model(), batch, with_top=self.objective.centers_scores)
        expected_scores = None
        if self.objective.centers_scores:
            expected_scores = padded(map(expected_score, batch, [values[:, 1:] for values in logprobs]))
            logprobs = [values[:, 0] for values in logprobs]
        for example, values in zip(batch, logprobs, strict=True):
            seen[example] = values.detach()
        responses = Responses(*loss_arguments(batch, logprobs), reference, noise_kl, expected_scores)
        return compute_losses(self.objective, responses)


def _tokens_run(passes: Passes, examples: list[Example]) -> int:
    return sum(len(example.token_ids) for example in passes.group_equals(examples))
