"""What the int8 KV cache costs a model: the KL over the whole vocabulary, on GSM8K's worked solutions."""

import argparse

import torch
from torch import Tensor

from benchmarks import workloads
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_states
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.records import Sequence


def solutions(folder: ModelFolder, count: int) -> list[Sequence]:
    sequences = []
    for problem in workloads.step_problems(count):
        prompt_ids = encode_prompt(problem["prompt"], folder.tokenizer, PromptSettings.parse({}))
        token_ids = folder.tokenizer.encode(problem["answer"], add_special_tokens=False)
        sequences.append(Sequence(prompt_ids, token_ids))
    return sequences


def quantize(folder: ModelFolder, scheme: str) -> Weights:
    plan = make_plan(folder.config, QuantSettings.parse({"scheme": scheme}))
    return Weights.quantize(folder.config, plan, select_kernels(), folder)


def all_logprobs(model: Transformer, sequence: Sequence) -> Tensor:
    logits = model.logits(response_states(model, [sequence]))
    return (logits.double() / model.divisor(1.0)).log_softmax(1)


@torch.no_grad()
def mean_kl(first: Transformer, second: Transformer, sequences: list[Sequence]) -> float:
    """KL(first || second), in nats for each token of a solution."""
    divergences = []
    for sequence in sequences:
        log_p = all_logprobs(first, sequence)
        log_q = all_logprobs(second, sequence)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(1))
    return torch.cat(divergences).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--problems", type=int, default=16)
    parser.add_argument("--scheme", default="bf16", help="of the weights. Another adds its KL from the bf16 model")
    args = parser.parse_args()

    folder = ModelFolder(args.model)
    sequences = solutions(folder, args.problems)
    print(f"{args.model} in {args.scheme}, {sum(len(each.token_ids) for each in sequences):,} tokens")
    weights = quantize(folder, args.scheme)
    models = {"bf16": Transformer(weights, kv_cache="bf16"), "int8": Transformer(weights, kv_cache="int8")}
    print(f"KL of the int8 cache from the bf16 cache: {mean_kl(models['bf16'], models['int8'], sequences):.4f}")
    if args.scheme != "bf16":
        unquantized = Transformer(quantize(folder, "bf16"))
        for name, model in models.items():
            print(f"KL from the bf16 model, with the {name} cache: {mean_kl(unquantized, model, sequences):.4f}")


if __name__ == "__main__":
    main()
