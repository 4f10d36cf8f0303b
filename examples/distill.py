"""On-policy distillation from a bf16 teacher into its own 4-bit copy: python examples/distill.py

The student writes, and the teacher scores each token. A token's advantage is how much likelier the teacher finds it,
which makes the policy gradient lower KL(student || teacher).
"""

import argparse
import random
from statistics import fmean, stdev

from torch import Tensor

import qarl

PROMPTS, SAMPLES, TOKENS = 4, 4, 48
QUESTIONS = ["Tell me about {}.", "Write a short story about {}.", "Why do people study {}?", "Explain {} to a child."]
TOPICS = ["volcanoes", "chess", "bees", "the moon", "bridges", "jazz", "fractions", "rivers", "robots", "bread"]
TOPICS += ["ancient Rome", "electricity", "whales", "money", "sleep", "deserts", "trains", "poetry", "viruses", "maps"]
HELD_OUT_TOPICS = ["glaciers", "cameras", "prime numbers", "football"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--calibration", default="none", help="With auto, the student starts much closer.")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--lr", type=float, default=3e-5)
parser.add_argument("--out", default="runs/distilled")
args = parser.parse_args()

teacher = qarl.load(args.model, scheme="bf16")
student = qarl.Learner(args.model, scheme="w4a16", calibration=args.calibration)


def prompts_about(topics: list[str]) -> list[str]:
    return [question.format(topic) for topic in topics for question in QUESTIONS]


def log_ratios(rollouts: list) -> list[Tensor]:
    """For each response, log(teacher / student) of each of its tokens."""
    return [teacher.logprobs(rollout.prompt_ids, rollout.token_ids) - rollout.logprobs for rollout in rollouts]


def describe_kl(ratios: list[Tensor]) -> str:
    """The mean KL per token and its standard error. e^r - r - 1 estimates it with less noise than -r does."""
    estimates = [(ratio.expm1() - ratio).mean().item() for ratio in ratios]
    return f"{fmean(estimates):.3f} +- {stdev(estimates) / len(estimates) ** 0.5:.3f}"


def held_out_kl() -> str:
    rollouts = student.policy.generate(prompts_about(HELD_OUT_TOPICS), samples=SAMPLES, max_new_tokens=TOKENS)
    return describe_kl(log_ratios(rollouts))


print(f"held-out KL before: {held_out_kl()}", flush=True)
random.seed(0)
for step in range(1, args.steps + 1):
    prompts = random.sample(prompts_about(TOPICS), PROMPTS)
    rollouts = student.policy.generate(prompts, samples=SAMPLES, max_new_tokens=TOKENS, seed=step)
    advantages = log_ratios(rollouts)

    metrics = student.forward_backward(rollouts, advantages, loss="dapo")
    metrics |= student.optim_step(lr=args.lr)
    print(f"step {step:2}  KL {describe_kl(advantages)}  mismatch {metrics['mismatch/max_abs']}", flush=True)

print(f"held-out KL after: {held_out_kl()}")
student.save(args.out)
