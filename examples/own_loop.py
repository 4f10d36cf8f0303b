"""Teach SmolLM2-135M to add, with a loop and a loss of your own: python examples/own_loop.py"""

import random

import torch
from torch import Tensor

import qarl

STEPS, PROMPTS, SAMPLES = 30, 8, 8


def reinforce(
    logprobs: Tensor, old_logprobs: Tensor, rollout_logprobs: Tensor, advantages: Tensor, mask: Tensor
) -> Tensor:
    """Each response's mean log-prob, times its advantage. The log-probs and the mask are [responses, tokens]."""
    mean_logprobs = (logprobs * mask).sum(-1) / mask.sum(-1)
    return -(advantages * mean_logprobs).mean()


learner = qarl.Learner("HuggingFaceTB/SmolLM2-135M-Instruct", scheme="w8a8")
random.seed(0)

for step in range(STEPS):
    pairs = [(random.randint(2, 49), random.randint(2, 49)) for _ in range(PROMPTS)]
    prompts = [f"What is {a} + {b}?" for a, b in pairs]
    answers = [str(a + b) for a, b in pairs for _ in range(SAMPLES)]

    rollouts = learner.policy.generate(prompts, samples=SAMPLES, max_new_tokens=16, seed=step)
    correct = [qarl.grade(rollout.text, answer) for rollout, answer in zip(rollouts, answers, strict=True)]
    rewards = torch.tensor(correct).float().view(PROMPTS, SAMPLES)
    advantages = qarl.group_advantages(rewards)

    metrics = learner.forward_backward(rollouts, advantages.flatten(), loss=reinforce)
    metrics |= learner.optim_step(lr=2e-5)
    print(f"step {step + 1:2}  reward {rewards.mean():.2f}  mismatch {metrics['mismatch/max_abs']}")

learner.save("runs/own-loop")
