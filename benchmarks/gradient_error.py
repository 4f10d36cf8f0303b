"""How far the gradient of `--backward auto` is from that of a backward in fp32, on a real policy gradient."""

import argparse
import math
from dataclasses import replace

import torch
from torch import Tensor

import qarl
from benchmarks import workloads
from qarl.kernels.select import select_kernels
from qarl.model.packing import response_logprobs
from qarl.model.transformer import Transformer
from qarl.quant.formats import SCHEMES
from qarl.records import Rollout


def add_gradient(model: Transformer, groups: list[list[Rollout]], sign: float) -> Tensor:
    """The gradient of every built-in objective on its first update, if every second response is rewarded.

    It returns each response's mean log-prob.
    """
    all_means = []
    for group in groups:
        rewards = torch.arange(len(group))[None] % 2.0
        advantages = qarl.group_advantages(rewards)[0]
        means = [logprobs.mean() for logprobs in response_logprobs(model, group, workloads.TEMPERATURE)]
        loss = -sign * advantages @ torch.stack(means)
        loss.backward()
        all_means += means
    return torch.stack(all_means).detach()


def norms(parameters: dict[str, Tensor]) -> dict[str, float]:
    return {name: parameter.grad.double().norm().item() for name, parameter in parameters.items()}


def measure(args: argparse.Namespace, scheme: str) -> None:
    learner = qarl.Learner(args.model, scheme, lora_rank=args.lora_rank)
    prompts = [problem["prompt"] for problem in workloads.step_problems(args.prompts)]
    groups = [learner.policy.generate([prompt], args.samples, args.new_tokens) for prompt in prompts]

    masters = learner.state.masters
    auto = learner.state.learner_model()
    fp32_kernels = select_kernels(backward="float")
    fp32_kernels.gradients.dtype = torch.float32
    fp32 = Transformer(replace(auto.weights, kernels=fp32_kernels), masters, auto.kv_cache)

    # Gradients add up, so subtracting the second leaves their difference in the buffers.
    means = add_gradient(fp32, groups, 1)
    sizes = norms(masters.parameters)
    if not add_gradient(auto, groups, -1).equal(means):
        raise SystemExit("error: the two forwards differ, so their gradients cannot be compared.")
    errors = norms(masters.parameters)
    whole = math.hypot(*errors.values()) / math.hypot(*sizes.values())
    relative = {name: errors[name] / size for name, size in sizes.items() if size}
    worst = max(relative, key=relative.__getitem__)
    print(f"{scheme}: {whole:.2%} for the whole gradient, and at most {relative[worst]:.2%}, for {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=workloads.SAMPLES)
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS)
    args = parser.parse_args()
    for scheme in args.schemes:
        measure(args, scheme)


if __name__ == "__main__":
    main()
