"""How far each export is from the policy that was trained, in the runtime that it is for.

    python -m experiments.export_distance [MODEL] [--scheme w8a8 w4a16]

A short LoRA run is trained in each scheme, so that it has every export. Its policy answers each prompt twice: by
sampling at temperature 1, and greedily. Each runtime then scores those tokens. transformers computes in fp32, and
llama.cpp is the `llama-server` on the PATH, with its own defaults.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import qarl
from experiments import llama_server
from experiments.llama_server import Scores
from qarl.evaluate import scheme_costs
from qarl.export.folder import FORMATS, export
from qarl.records import Rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    *scheme_costs.PROMPTS,
    "Name three rivers and the countries that they cross.",
    "What is 17 + 25? Explain.",
    "How do I boil an egg?",
    "Write a Python function that counts the vowels in a word.",
    "Describe a market in the morning.",
    "What does a compiler do?",
    "Give me advice for a first job interview.",
    "Is 91 a prime number? Why?",
]
NEW_TOKENS = 32
TRAINING = {"lora_rank": 8, "steps": 1, "prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8}

Score = Callable[[list[int], list[int]], Scores]


def alternating(completions: list[Any], **_: Any) -> list[int]:
    """A reward that moves the weights in every step."""
    return [index % 2 for index in range(len(completions))]


@torch.no_grad()
def score_in_transformers(model: Any, prompt_ids: list[int], token_ids: list[int]) -> Scores:
    ids = torch.tensor([prompt_ids + token_ids[:-1]])
    logprobs = model(input_ids=ids, logits_to_keep=len(token_ids)).logits[0].log_softmax(dim=1)
    return Scores(logprobs[range(len(token_ids)), token_ids], logprobs.argmax(dim=1).tolist())


def runtimes(format: str, folder: Path) -> Iterator[tuple[str, Score]]:
    if format != "gguf":
        loader = AutoPeftModelForCausalLM if format == "peft" else AutoModelForCausalLM
        yield "transformers", partial(score_in_transformers, loader.from_pretrained(folder, dtype=torch.float32))
        return
    with llama_server.serving(folder / "model.gguf") as server:
        yield "llama.cpp", server.score
    read_back = AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    yield "transformers", partial(score_in_transformers, read_back)


def describe(score: Score, sampled: list[Rollout], greedy: list[Rollout], tokenizer: Any) -> str:
    """The mean and the largest gap in a sampled token's log-prob, and how many greedy responses stay the same."""

    def whole_characters(rollout: Rollout) -> list[int]:
        return list(takewhile(lambda id: "\ufffd" not in tokenizer.decode([id]), rollout.token_ids))

    gaps = []
    for rollout in sampled:
        if token_ids := whole_characters(rollout):
            gaps.append(score(rollout.prompt_ids, token_ids).logprobs - rollout.logprobs[: len(token_ids)])
    gap = torch.cat(gaps).abs()
    num_same = 0
    for rollout in greedy:
        token_ids = whole_characters(rollout)
        num_same += score(rollout.prompt_ids, token_ids).likeliest == token_ids
    return f"{gap.mean():.3f} | {gap.max():.2f} | {num_same} of {len(greedy)}"


def measure(model: str, scheme: str, folder: Path) -> None:
    run = qarl.train(model=model, scheme=scheme, data="arithmetic", reward=alternating, out=folder / "run", **TRAINING)
    policy = qarl.load(run.path)
    sampled = policy.generate(PROMPTS, samples=1, max_new_tokens=NEW_TOKENS)
    greedy = policy.generate(PROMPTS, samples=1, max_new_tokens=NEW_TOKENS, temperature=0)
    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    for format in FORMATS:
        size = export(str(run.path), folder / format, format, {})["bytes"] / 2**20
        for runtime, score in runtimes(format, folder / format):
            distance = describe(score, sampled, greedy, tokenizer)
            print(f"| `{scheme}` | `{format}` | {size:.0f} | {runtime} | {distance} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--scheme", nargs="+", default=["w8a8", "w4a16"], choices=["bf16", "w8a8", "w4a8", "w4a16"])
    args = parser.parse_args()
    if not llama_server.PROGRAM:
        parser.error("llama.cpp's llama-server is not on the PATH. Install it.")

    print("| scheme | format | MiB | run in | mean gap | largest gap | same greedy text |")
    print("|---" * 7 + "|")
    for scheme in args.scheme:
        with tempfile.TemporaryDirectory() as folder:
            measure(args.model, scheme, Path(folder))


if __name__ == "__main__":
    main()
