"""`qarl.Learner`: gradients on the sampler's own codes, and updates of the fp32 masters behind them."""

import logging
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from qarl.data.turns import as_sequences
from qarl.distributed.ranks import launched_ranks
from qarl.errors import QarlError
from qarl.kernels.protocol import PackedWeight
from qarl.learn import saved
from qarl.learn.built_in_loss import BuiltInLoss
from qarl.learn.centering import require_top
from qarl.learn.examples import Example, make_examples
from qarl.learn.mismatch import measure_gap
from qarl.learn.objectives import ObjectiveSettings, make_objective
from qarl.learn.passes import Passes
from qarl.learn.settings import LearnerSettings
from qarl.learn.state import LearnerState
from qarl.learn.user_functions import NamedFunction
from qarl.learn.user_loss import UserLoss
from qarl.model.transformer import Transformer
from qarl.records import Message, Sequence
from qarl.run.identity import digest
from qarl.sample.policy import Policy, given_settings

logger = logging.getLogger(__name__)

Metrics = dict[str, float | None]


@dataclass
class _Sampled:
    """What later updates need of the weights that sampled the last rollouts, once the learner has moved on."""

    version: int | None = None
    codes: list[PackedWeight] | None = None
    """To count the codes that have flipped since."""
    model: Transformer | None = None
    """To compute old log-probs. It is kept only when the sampler's are not the learner's."""


class Learner:
    """A model in training. `model` is a hub name, a model folder, a run folder, or a folder that `save` wrote.

    From the last two, it goes on with their settings and their optimizer's state. `settings` are those of
    quantization, prompts, the engine, the learner, the objective and the optimizer. `seed` fixes the first values of
    LoRA's adapters.

    With another `optimizer` or `lora_rank`, it starts afresh from the saved weights, which for a run are those of
    model/. Giving `lr` drops the stored schedule.
    """

    def __init__(self, model: str | os.PathLike[str] | saved.Start, scheme: str | None = None, **settings: Any) -> None:
        if isinstance(model, saved.Start):
            self._settings = LearnerSettings.parse(settings | {"scheme": scheme})
            start = model
        else:
            given = given_settings(model, scheme, settings)
            self._settings = saved.settings_for(model, given)
            start = saved.find_start(model, self._settings)

        with launched_ranks(self._settings.hardware.device) as ranks:
            self._ranks = ranks
            self.state = LearnerState(start.folder, self._settings, ranks, start.run)
            self._steps = saved.restore(start, self.state)
        top_logprobs = self._settings.objective.top_logprobs
        self.policy = Policy(start.folder, self._settings, self.state.sampler_model, top_logprobs)
        """Samples with the newest weights."""
        self.expects_exact = self._settings.update.learner == "aligned"
        """Whether the rollouts' log-probs should equal the learner's in every bit."""

        self._passes = Passes(self.state, self._settings.update, ranks)
        self._loaded: dict[str, NamedFunction] = {}
        self._sampled = _Sampled()

    def forward_backward(
        self,
        rollouts: Iterable[Sequence | list[Message]],
        advantages: Tensor | Iterable[float | Tensor] | None = None,
        loss: str | Callable[..., Any] | None = None,
    ) -> Metrics:
        """Add the gradient of the mean loss over `rollouts`. Gradients add up until `optim_step`.

        An advantage is a number for a response, or a tensor with one for each of its tokens, which may be padded with
        0. `loss` is an objective's name, or a function with `qarl.tbpo_loss`'s five arguments. By default it is the
        `objective` setting.

        "sft" needs no advantages. Without them it also takes lists of messages, and trains the assistant's turns.

        The metrics are `loss`, `mismatch/max_abs`, `mismatch/kl`, `band/dropped`, `responses/trained`,
        `tokens/trained` and any of the loss's own. An interrupted backward drops the whole gradient, with a warning.
        """
        objective = self._objective(loss)
        if advantages is None:
            if not (isinstance(objective, BuiltInLoss) and objective.objective.supervised):
                raise QarlError('advantages are needed by every loss but "sft". Give one for each rollout.')
            rollouts = as_sequences(rollouts, self.state.folder, self._settings.prompts)
            advantages = [1.0] * len(rollouts)
        examples = make_examples(rollouts, advantages, self.state.folder.config)
        centers_scores = isinstance(objective, BuiltInLoss) and objective.objective.centers_scores
        if centers_scores:
            require_top(examples)
        if self._ranks.size > 1:
            self._ranks.require_same({"rollouts or advantages": _fingerprint(examples)})
        self._note_version(examples)
        trained = [example for example in examples if objective.needs(example)]
        stale = [example for example in trained if example.version not in (None, self.state.version)]
        self._set_old_logprobs(stale, with_top=centers_scores)

        outcome = objective.backward(self._passes, examples)
        gap = self._measure_mismatch(outcome.logprobs)
        return {
            "loss": None,
            "band/dropped": None,
            **outcome.metrics,
            "mismatch/max_abs": gap.get("max_abs"),
            "mismatch/kl": gap.get("kl"),
            "responses/trained": len(trained),
            "tokens/trained": sum(example.num_trained_tokens for example in trained),
        }

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Apply the gradient, clear it, and quantize the weights again.

        With no gradient, or one that is not finite, the weights stay. By default `lr` follows the optimizer's
        settings, with one step of their schedule for each call.

        The metrics are `grad_norm`, `updates/applied`, `updates/skipped`, `lr` and `weights/flipped`, which counts
        from the weights that sampled the last rollouts.
        """
        if lr is None:
            lr = self._settings.optimizer.lr_at(self._steps + 1)
        elif not (isinstance(lr, Real | Tensor) and 0 <= lr < math.inf):
            raise QarlError(f"lr cannot be {lr!r:.60}. Give a number of 0 or more.")
        self._steps += 1
        if self._sampled.codes is None:
            self._sampled.codes = self.state.sampler_model().weights.codes()
        if not self.expects_exact and self._sampled.version == self.state.version:
            self._sampled.model = self.state.learner_model()

        had_gradient = self.state.has_gradient
        norm = self.state.update(float(lr)) if had_gradient else 0.0
        skipped = not math.isfinite(norm)
        return {
            "grad_norm": None if skipped else norm,
            "updates/applied": int(had_gradient and not skipped),
            "updates/skipped": int(skipped),
            "weights/flipped": self.state.sampler_model().weights.flipped_since(self._sampled.codes),
            "lr": float(lr),
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the weights, the settings and the optimizer's state, for `qarl.load` and `qarl.Learner`.

        `folder` must be new, empty or an earlier save, which is replaced in one move. Files that were added to it are
        kept. A gradient that has not been applied is not saved.
        """
        return saved.save(folder, self.state, self._settings, self._steps)

    def _objective(self, loss: str | Callable[..., Any] | None) -> BuiltInLoss | UserLoss:
        settings = self._settings.objective
        if loss is not None:
            settings = ObjectiveSettings.taken_from(settings, objective=loss)
        if built_in := make_objective(settings):
            # With an exact sampler, what centering subtracts is zero.
            return BuiltInLoss(replace(built_in, centers_scores=False) if self.expects_exact else built_in)
        choice = settings.objective
        if not isinstance(choice, str):
            return UserLoss(NamedFunction.load("objective", choice), settings.kl_coef)
        # A file is run once, so that its function can keep state.
        if choice not in self._loaded:
            self._loaded[choice] = NamedFunction.load("objective", choice)
        return UserLoss(self._loaded[choice], settings.kl_coef)

    def _note_version(self, examples: list[Example]) -> None:
        """Let go of earlier weights once rollouts of other weights arrive."""
        versions = [self.state.version if example.version is None else example.version for example in examples]
        if versions and max(versions) != self._sampled.version:
            self._sampled = _Sampled(max(versions))

    def _set_old_logprobs(self, stale: list[Example], with_top: bool) -> None:
        """An exact sampler's log-probs are the learner's old ones, so they need no pass of their own."""
        for example in stale:
            example.old_logprobs = example.rollout_logprobs
            example.old_top_logprobs = example.top.logprobs if example.top else None
        if self._sampled.model is None:
            return
        known = [example for example in stale if example.version == self._sampled.version]
        for example, logprobs in zip(known, self._passes.score(self._sampled.model, known, with_top), strict=True):
            if with_top:
                example.old_logprobs, example.old_top_logprobs = logprobs[:, 0], logprobs[:, 1:]
            else:
                example.old_logprobs = logprobs

    def _measure_mismatch(self, logprobs: dict[Example, Tensor]) -> dict[str, float]:
        """The gap to the sampler, over the tokens that the present weights sampled. Empty if there are none."""
        ours, theirs = [], []
        for example, values in logprobs.items():
            if example.rollout_logprobs is not None and example.version == self.state.version and example.mask.any():
                ours.append(values[example.mask])
                theirs.append(example.rollout_logprobs[example.mask])
        if not ours:
            return {}
        gap = measure_gap(ours, theirs)
        if self.expects_exact and gap["max_abs"] != 0:
            self.expects_exact = False
            logger.warning(
                "the learner's log-probs differ from the sampler's by up to %.3g, and should be equal. From now on old "
                "log-probs are recomputed, and the objective's weight corrects the gap. Unless the rollouts came from "
                "another policy, please report `qarl doctor`.",
                gap["max_abs"],
            )
        return gap


def _fingerprint(examples: list[Example]) -> str:
    contents = [(each.prompt_ids, each.token_ids, each.mask.tolist(), each.advantage.tolist()) for each in examples]
    return digest([repr(contents).encode()])
