"""TBPO as a policy loss of verl, which imports this module in each of its processes. See docs/migrating.md.

It only translates verl's arguments for `learn/losses.py`, and must not import the kernels.
"""

import logging
from dataclasses import dataclass
from functools import cache

from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, register_policy_loss
from verl.workers.config import ActorConfig, PolicyLossConfig

from qarl.errors import QarlError
from qarl.learn.losses import Responses, compute_losses
from qarl.learn.objectives import CAP, DELTA_HIGH, DELTA_LOW, EPS_HIGH, ObjectiveSettings, make_tbpo

logger = logging.getLogger(__name__)

_MEAN_OVER_RESPONSES = "seq-mean-token-mean"
_RATIOS_REMEDY = "Under algorithm.rollout_correction, set rollout_is=token and rollout_is_threshold=inf."


@dataclass
class TBPOConfig(PolicyLossConfig):
    """verl's `policy_loss` with TBPO's settings, since its own class refuses keys that it does not know."""

    tbpo_eps_high: float = EPS_HIGH
    tbpo_delta_low: float = DELTA_LOW
    tbpo_delta_high: float = DELTA_HIGH
    tbpo_cap: float = CAP
    tbpo_beyond_cap: str = "clamp"

    def __post_init__(self) -> None:
        # verl builds its config before any model, so a bad value stops the job at its start.
        _settings(self)


@register_policy_loss("tbpo")
def policy_loss(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str,
    config: ActorConfig,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """One micro-batch's share of the update's loss. Every tensor is `[responses, tokens]`."""
    if loss_agg_mode != _MEAN_OVER_RESPONSES:
        _warn_once(
            f"TBPO is a mean over responses, but loss_agg_mode={loss_agg_mode} weights them by length. "
            f"Set actor_rollout_ref.actor.loss_agg_mode={_MEAN_OVER_RESPONSES}, unless you mean that."
        )
    mask = response_mask.bool()
    rollout_log_prob = old_log_prob - _log_ratios(rollout_is_weights, mask)
    response_advantages = _one_per_response(advantages, mask)
    responses = Responses(log_prob, old_log_prob, rollout_log_prob, response_advantages, mask)
    objective = make_tbpo(_settings(config.policy_loss))
    losses = compute_losses(objective, responses)

    # verl averages losses of tokens, over the whole update's micro-batches and ranks. Give each token its response's.
    # A row with no token adds nothing, but verl counts it among the responses. `qarl.tbpo_loss` does not.
    token_losses = losses.loss[:, None].expand_as(mask)
    loss = agg_loss(token_losses, mask, loss_agg_mode, **config.global_batch_info)
    num_responses = max(int(mask.any(-1).sum()), 1)
    return loss, {
        "actor/tbpo_dropped": losses.outside_band.sum().item() / num_responses,
        "actor/tbpo_weight": losses.weight.sum().item() / num_responses,
    }


def _settings(config: PolicyLossConfig) -> ObjectiveSettings:
    return ObjectiveSettings.parse({name: config[name] for name in config if name.startswith("tbpo_")})


def _one_per_response(advantages: Tensor, mask: Tensor) -> Tensor:
    """verl has an advantage for each token. Take that of each response's first token, and check the others."""
    first_position = mask.int().argmax(1, keepdim=True)
    first = advantages.gather(1, first_position)
    differs = ~advantages.isclose(first, atol=1e-6, equal_nan=True)
    if (mask & differs).any():
        raise QarlError(
            "TBPO needs one advantage for each response, and these differ between its tokens. "
            "Set algorithm.adv_estimator=grpo, or another estimator that scores whole responses."
        )
    return first[:, 0]


def _log_ratios(weights: Tensor | None, mask: Tensor) -> Tensor | float:
    """Each token's `log pi_old - log mu`. verl does not tell a loss how it made `weights`, so they are checked.

    verl gives a loss no log-probs of the sampler. With rollout_is=token and no threshold, its weights are the tokens'
    ratios, bounded only at e^±20. Those of rollout_is_batch_normalize cannot be told from them. Tokens that rollout_rs
    rejects are outside `mask`, so TBPO's means are over the rest.
    """
    if weights is None:
        _warn_once(
            f"TBPO got no rollout weights, so it does not correct for the sampler: its weight is 1. {_RATIOS_REMEDY} "
            "Keep actor_rollout_ref.rollout.calculate_log_probs on."
        )
        return 0.0
    if (mask & (weights == 0)).any():
        raise QarlError(f"TBPO needs every token's ratio, and some rollout weights are 0. {_RATIOS_REMEDY}")
    log_ratios = weights.float().log().where(mask, -float("inf"))
    if _look_truncated(log_ratios, mask):
        _warn_once(f"TBPO needs each token's own ratio, and these look truncated or per sequence. {_RATIOS_REMEDY}")
    return log_ratios


def _look_truncated(log_ratios: Tensor, mask: Tensor) -> bool:
    """Whether several tokens of one response share its largest ratio, and that ratio is not near 1.

    True ratios are equal only near 1. Truncated ones are equal at the threshold, and a sequence's weight everywhere.
    """
    largest = log_ratios.amax(1, keepdim=True)
    at_largest = mask & (log_ratios == largest)
    far_from_one = largest.abs() > 0.1
    ties = (at_largest & far_from_one).sum(1)
    return bool((ties > 1).any())


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
