"""How far each scheme is from the unquantized model, with and without calibration, and how long calibrating takes.

    QARL_DATA=FOLDER python -m experiments.calibration MODEL [--scheme w8a8 w4a16]

The KL is over the whole vocabulary, from transformers in fp32, on text that was not calibrated on: solutions from
GSM8K's test set, as plain text and as replies in a chat; prose from Python's manual; and code from its library.
A passage of prose or code has a prompt of one token. That token's activations are huge, so the prediction made from it
alone can outweigh all others: the figure in brackets leaves it out.
"""

import argparse
import importlib
import inspect
import json
import os
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_states
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.records import Sequence
from qarl.sample.calibration import find_calibration

PROBLEMS = 12
TOPICS = ("objects", "naming", "exceptions", "debugger", "truth", "sequence-types")
FUNCTIONS = ("heapq._siftdown", "shlex.quote", "colorsys.rgb_to_hsv", "copy.deepcopy", "fnmatch.filter")
PASSAGE_TOKENS = 128


def make_texts(folder: ModelFolder) -> dict[str, list[Sequence]]:
    """The KL is measured on each sequence's response."""
    tokenizer = folder.tokenizer
    lines = (Path(os.environ["QARL_DATA"]) / "gsm8k" / "test.jsonl").read_text().splitlines()
    plain, chat = [], []
    for index, line in enumerate(lines[: 2 * PROBLEMS]):
        problem = json.loads(line)
        solution = tokenizer.encode(problem["answer"], add_special_tokens=False)
        if index < PROBLEMS:
            plain.append(Sequence(tokenizer.encode(problem["question"] + "\n"), solution))
        else:
            chat.append(Sequence(encode_prompt(problem["question"], tokenizer, PromptSettings()), solution))

    def passage(text: str) -> Sequence:
        ids = tokenizer.encode(text[:2000])
        return Sequence(ids[:1], ids[1:PASSAGE_TOKENS])

    prose = [passage(" ".join(topics[name].split())) for name in TOPICS]
    code = []
    for name in FUNCTIONS:
        module, function = name.split(".")
        code.append(passage(inspect.getsource(getattr(importlib.import_module(module), function))))
    return {"GSM8K": plain, "GSM8K, chat": chat, "prose": prose, "code": code}


def reference_logprobs(folder: ModelFolder, texts: dict[str, list[Sequence]]) -> dict[str, Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    return {kind: response_logprobs(model, sequences) for kind, sequences in texts.items()}


def response_logprobs(model: torch.nn.Module, sequences: list[Sequence]) -> Tensor:
    """A transformers model's log-probs of the whole vocabulary, with a row for each response token."""
    rows = []
    for sequence in sequences:
        ids = torch.tensor([sequence.prompt_ids + sequence.token_ids[:-1]])
        rows.append(model(ids, logits_to_keep=len(sequence.token_ids)).logits[0].log_softmax(1))
    return torch.cat(rows)


def divergence(model: Transformer, sequences: list[Sequence], reference: Tensor) -> float:
    return token_divergences(model, sequences, reference).mean().item()


def token_divergences(model: Transformer, sequences: list[Sequence], reference: Tensor) -> Tensor:
    logits = model.logits(response_states(model, sequences)).cpu()
    logprobs = (logits / model.divisor(1.0)).log_softmax(1)
    return (reference.exp() * (reference - logprobs)).sum(1)


def describe(model: Transformer, sequences: list[Sequence], reference: Tensor) -> str:
    divergences = token_divergences(model, sequences, reference)
    if len(sequences[0].prompt_ids) > 1:
        return f"{divergences.mean():.4f}"
    by_sequence = divergences.split([len(sequence.token_ids) for sequence in sequences])
    later = torch.cat([tokens[1:] for tokens in by_sequence])
    return f"{divergences.mean():.4f} ({later.mean():.4f})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--scheme", nargs="+", default=["bf16", "w8a8", "fp8", "w4a16", "w4a8"])
    args = parser.parse_args()
    folder, kernels = ModelFolder(args.model), select_kernels()
    texts = make_texts(folder)
    reference = reference_logprobs(folder, texts)

    print(f"| scheme | calibration | {' | '.join(texts)} | seconds | CPU seconds |")
    print("|---" * (len(texts) + 4) + "|")
    for scheme in args.scheme:
        for choice in ("none", "auto"):
            settings = QuantSettings.parse({"scheme": scheme, "calibration": choice})
            started, cpu_started = time.monotonic(), time.process_time()
            calibration = find_calibration(folder, settings, kernels)
            times = f"{time.monotonic() - started:.0f} | {time.process_time() - cpu_started:.0f}"
            plan = make_plan(folder.config, settings)
            model = Transformer(Weights.quantize(folder.config, plan, kernels, folder, calibration=calibration))
            divergences = [describe(model, texts[kind], reference[kind]) for kind in texts]
            print(f"| {scheme} | {choice} | {' | '.join(divergences)} | {times} |", flush=True)


if __name__ == "__main__":
    # By default an empty cache, so that every calibration is made and timed.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("QARL_CACHE", cache)
        main()
