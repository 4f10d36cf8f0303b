"""Losses and advantages as a user would write them."""

import qarl


def tbpo(logprobs, old_logprobs, rollout_logprobs, advantages, mask):
    loss, metrics = qarl.tbpo_loss(logprobs, old_logprobs, rollout_logprobs, advantages, mask)
    return loss, metrics | {"mine/responses": len(mask), "step": -1, "reward/mean": -1}


def above_the_worst(rewards):
    return rewards - rewards.min(1, keepdim=True).values
