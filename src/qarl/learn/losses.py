"""The arithmetic of the built-in objectives, as pure functions of log-probs."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.learn.objectives import CAP, DELTA_HIGH, DELTA_LOW, EPS_HIGH, Band, Correction, Objective, tbpo

MAX_LOG_RATIO = 20.0
"""An open side of a band ends here, as in verl, so that a gradient and its square stay finite in fp32."""
NOISE_DEVIATIONS = 3.0
"""How many standard deviations of rounding noise a band allows for."""
MAX_LOGPROB = 1e30
"""Stands in for an infinite log-prob, so that differences and sums stay finite."""


@dataclass(frozen=True)
class Responses:
    """Padded `[responses, tokens]` tensors. Values outside the mask are ignored."""

    logprobs: Tensor
    """The learner now. These carry a gradient."""
    old_logprobs: Tensor
    """The learner when the responses were sampled."""
    rollout_logprobs: Tensor
    """The sampler."""
    advantages: Tensor
    """`[responses]`, or one for each token."""
    mask: Tensor
    reference_logprobs: Tensor | None = None
    """The starting model. Only the KL penalty needs it."""
    noise_kl: float = 0.0
    """The KL per token that rounding alone puts between two versions of the weights."""
    expected_scores: Tensor | None = None
    """What score centering subtracts from each token's ratio. These carry a gradient too."""


@dataclass(frozen=True)
class Losses:
    """One value per response."""

    loss: Tensor
    """Summed over an update and divided by `Objective.normalizer`, this is the objective's loss."""
    outside_band: Tensor
    """Whether the band clipped every one of its tokens."""
    has_gradient: Tensor
    """False where the backward pass may be skipped, whatever the cause."""
    weight: Tensor
    """The correction's mean over its tokens."""


def compute_losses(objective: Objective, responses: Responses) -> Losses:
    """A response's loss does not depend on the others, so micro-batches can be computed apart."""
    mask = responses.mask.bool()
    lengths = mask.sum(-1, keepdim=True).clamp(min=1)
    logprobs = _widen(responses.logprobs, mask)
    old_logprobs = _widen(responses.old_logprobs.detach(), mask)
    advantages = responses.advantages.detach().to(logprobs)
    if advantages.ndim == 1:
        advantages = advantages[:, None]
    advantages = advantages.where(mask, 0)
    if objective.positive_only:
        advantages = advantages.clamp(min=0)

    weights = torch.ones_like(logprobs)
    if objective.correction is not None:
        rollout_logprobs = _widen(responses.rollout_logprobs.detach(), mask)
        weights *= _importance_weights(objective.correction, old_logprobs - rollout_logprobs, lengths)

    log_ratio = logprobs - old_logprobs
    if objective.sequence_ratio:
        # Each token takes its response's value but keeps its own gradient, so its weight acts on it alone.
        mean_log_ratio = log_ratio.detach().sum(-1, keepdim=True) / lengths
        log_ratio = mean_log_ratio + (log_ratio - log_ratio.detach())
    bounded = _clamp_to_band(objective.band, log_ratio, advantages, responses.noise_kl, lengths)

    if objective.supervised:
        ratio = logprobs
        clipped = torch.zeros_like(mask)
    elif objective.ratio_as_weight:
        ratio = bounded.exp().detach() * logprobs
        clipped = torch.zeros_like(mask)
    else:
        ratio = bounded.exp()
        clipped = (bounded != log_ratio) & (advantages != 0)
    if responses.expected_scores is not None:
        ratio = ratio - responses.expected_scores.where(mask & ~clipped, 0)
    token_losses = -weights * ratio * advantages
    has_gradient = (weights * advantages != 0) & ~clipped

    if objective.kl_coef:
        assert responses.reference_logprobs is not None, "the KL penalty needs the reference's log-probs"
        reference_logprobs = _widen(responses.reference_logprobs.detach(), mask)
        token_losses = token_losses + objective.kl_coef * kl_estimate(reference_logprobs - logprobs)
        has_gradient = mask

    if objective.average == "responses":
        token_losses = token_losses / lengths
    return Losses(
        loss=token_losses.sum(-1).to(torch.promote_types(responses.logprobs.dtype, torch.float32)),
        outside_band=clipped.sum(-1) == lengths[:, 0],
        has_gradient=has_gradient.any(-1),
        weight=(weights * mask / lengths).sum(-1),
    )


def learns_from(objective: Objective, advantages: Tensor) -> Tensor:
    """Which advantages can add to the loss. The other responses need no forward pass."""
    if objective.kl_coef:
        return torch.ones_like(advantages, dtype=torch.bool)
    return advantages > 0 if objective.positive_only else advantages != 0


def tbpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    rollout_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    eps_high: float = EPS_HIGH,
    delta_low: float = DELTA_LOW,
    delta_high: float = DELTA_HIGH,
    cap: float = CAP,
    beyond_cap: Literal["clamp", "drop"] = "clamp",
) -> tuple[Tensor, dict[str, float]]:
    """TBPO's mean loss and its metrics, for use in any trainer.

    `logprobs` are the policy's now, `old_logprobs` its own before this step's updates, and `rollout_logprobs` the
    sampler's. They and `mask` are padded `[responses, tokens]` tensors; `advantages` is `[responses]`, or has their
    shape. Values outside the mask are ignored, even NaN, and a row with no token is not counted.
    `math.inf` turns a bound off.

    The metrics are `band/dropped`, the share of responses outside the band, and `correction/mean`, the mean weight.
    """
    shapes = [list(tensor.shape) for tensor in (logprobs, old_logprobs, rollout_logprobs, mask)]
    if logprobs.ndim != 2 or any(shape != shapes[0] for shape in shapes):
        raise QarlError(f"the three log-probs and the mask need one shape, [responses, tokens], but have {shapes}.")
    if advantages.shape not in (logprobs.shape[:1], logprobs.shape):
        raise QarlError(
            f"advantages needs one value per response, {shapes[0][:1]}, or per token, but is {list(advantages.shape)}."
        )
    if not (eps_high >= 0 and delta_low >= 0 and delta_high >= 0 and cap >= 1):
        raise QarlError("eps_high, delta_low and delta_high must be at least 0, and cap at least 1.")
    if beyond_cap not in ("clamp", "drop"):
        raise QarlError(f"beyond_cap must be 'clamp' or 'drop', not {beyond_cap!r}.")

    objective = tbpo(eps_high, delta_low, delta_high, cap, beyond_cap)
    responses = Responses(logprobs, old_logprobs, rollout_logprobs, advantages, mask)
    losses = compute_losses(objective, responses)
    count = max(int(mask.bool().any(-1).sum()), 1)
    metrics = {
        "band/dropped": losses.outside_band.sum().item() / count,
        "correction/mean": losses.weight.sum().item() / count,
    }
    return losses.loss.sum() / count, metrics


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The estimate `e^d - d - 1` of KL(pi || reference), for `d = log reference - log pi`."""
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def _clamp_to_band(band: Band, log_ratio: Tensor, advantages: Tensor, noise_kl: float, lengths: Tensor) -> Tensor:
    # Noise with a KL of k lowers the mean log-ratio of T tokens by k, and spreads it by sqrt(2k / T).
    spread = NOISE_DEVIATIONS * (2 * noise_kl / lengths.to(log_ratio)).sqrt()
    if_negative = log_ratio.clamp(_log(band.low) - noise_kl - spread, _log(band.negative_high) + spread)
    if_positive = log_ratio.clamp(max=_log(band.high) + spread)
    return torch.where(advantages < 0, if_negative, if_positive)


def _importance_weights(correction: Correction, log_gap: Tensor, lengths: Tensor) -> Tensor:
    if correction.over != "token":
        log_gap = log_gap.sum(-1, keepdim=True)
    if correction.over == "mean":
        log_gap = log_gap / lengths
    bounded = log_gap.clamp(_log(correction.low), _log(correction.high))
    if correction.drop:
        return bounded.exp() * (bounded == log_gap)
    return bounded.exp()


def _log(bound: float) -> float:
    return min(math.log(bound), MAX_LOG_RATIO) if bound > 0 else -math.inf


def _widen(logprobs: Tensor, mask: Tensor) -> Tensor:
    """Zero the padding before any arithmetic, since 0 * NaN is NaN. Widen, since TBPO's band is finer than bf16."""
    widest = torch.float32 if logprobs.device.type == "mps" else torch.float64
    return logprobs.where(mask, 0).to(widest).clamp(-MAX_LOGPROB, MAX_LOGPROB)
