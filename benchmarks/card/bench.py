"""`card.sh bench`: rollout speed, and a training step's time and peak memory, for each scheme beside bf16 peers."""

import importlib.util
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from benchmarks.card import device
from benchmarks.card.cases import Case, Queue, Result
from benchmarks.card.ours import Ours
from benchmarks.card.peer import StandIn
from benchmarks.card.shapes import MODELS, QWEN3_8B, Model, RandomFolder, Sizes, random_prompts
from benchmarks.card.vllm_peer import Vllm

Contender = Ours | StandIn | Vllm
PEER = StandIn()
VLLM = Vllm()
W8A8_INT8 = Ours("w8a8", "int8")
W4A16 = Ours("w4a16")
OURS = (W8A8_INT8, W4A16, Ours("w8a8"), Ours("bf16"), Ours("w4a8"), Ours("fp8"))
# Beyond the targets, a dry run takes one case in so many.
_DRY_RUN_STRIDE = 23

_decoders: dict[tuple[str, str], Any] = {}
"""A worker keeps its last model for the next case, and never holds two."""


@dataclass(frozen=True)
class Rollouts:
    """Decode steps of `batch` sequences, each of `context` tokens."""

    model: Model
    batch: int
    context: int

    def name(self, contender: Contender) -> str:
        return f"rollout {self.model.name} {self.batch} x {self.context} {contender.name}"

    def measure(self, contender: Contender, sizes: Sizes) -> Result:
        key = (self.model.name, contender.name)
        if key not in _decoders:
            _decoders.clear()
            device.reset_memory()
            folder = RandomFolder(sizes.config(self.model, self.model.sampled_layers), sizes.device)
            _decoders[key] = contender.decoder(folder, sizes)
        device.reset_memory()
        seconds = _decoders[key].seconds(self.batch, self.context)
        return {"seconds": seconds, "tokens_per_second": self.batch * sizes.timed_steps / seconds}


@dataclass(frozen=True)
class Step:
    """A prefill, `batch` responses that end at `context` tokens, and one update on all of them."""

    model: Model
    batch: int
    context: int

    def name(self, contender: Contender) -> str:
        return f"step {self.model.name} {self.batch} x {self.context} {contender.name}"

    def measure(self, contender: Ours | StandIn, sizes: Sizes) -> Result:
        _decoders.clear()
        device.reset_memory()
        folder = RandomFolder(sizes.config(self.model, self.model.trained_layers), sizes.device)
        trainer = contender.trainer(folder, sizes)
        advantages = torch.tensor([1.0, -1.0]).repeat(self.batch // 2)

        def step(context: int) -> Result:
            prompt_length = max(2, context // 8)
            prompts = random_prompts(self.batch // sizes.group_size, prompt_length, folder.config.vocab_size)
            return trainer.step(prompts, context - prompt_length, advantages)

        if sizes.warm_up_steps:
            step(sizes.contexts[0])
        device.reset_memory()
        result = step(self.context)
        seconds = result["rollout_seconds"] + result["update_seconds"]
        return {"seconds": seconds, "peak_gib": device.peak_gib(), **result}


def targets(sizes: Sizes) -> list[tuple[Rollouts | Step, Ours, float]]:
    """Where qarl should be how many times as fast as its faster peer."""
    (one, some, _), (_, long) = sizes.batches, sizes.contexts
    return [
        (Rollouts(QWEN3_8B, some, long), W8A8_INT8, 1.5),
        (Rollouts(QWEN3_8B, one, long), W4A16, 1.5),
        (Step(QWEN3_8B, some, long), W8A8_INT8, 1.3),
    ]


def queues(sizes: Sizes) -> list[Queue]:
    ours = [contender for contender in OURS if device.runs(contender.scheme)]
    # The peer goes first, which gives qarl's kernels time to compile.
    first = [(work, PEER) for work, _, _ in targets(sizes)]
    first += [(work, contender) for work, contender, _ in targets(sizes)]
    if importlib.util.find_spec("vllm") and not sizes.dry_run:
        first += [(work, VLLM) for work in _rollouts(QWEN3_8B, sizes)]
    rest = []
    for contenders in ([PEER, *ours[:2]], ours[2:]):
        for model in MODELS:
            for contender in contenders:
                rest += [(work, contender) for work in [*_rollouts(model, sizes), _short_step(model, sizes)]]
    if sizes.dry_run:
        rest = rest[::_DRY_RUN_STRIDE]

    cases = []
    for work, contender in dict.fromkeys(first + rest):
        cases.append(Case(work.name(contender), partial(work.measure, contender, sizes)))
    if sizes.dry_run:
        return [Queue(cases)]
    compiles = []
    for model, contender in dict.fromkeys((work.model, each) for work, each in first + rest if each in ours):
        compile_ahead = partial(contender.compile, model, sizes, device.capability())
        compiles.append(Case(f"compile {model.name} {contender.name}", compile_ahead))
    return [Queue(cases), Queue(compiles, device.SIDE_WORKERS)]


def summary(results: list[Result], sizes: Sizes) -> list[str]:
    by_name = {result["name"]: result for result in results}
    rollouts = [work for model in MODELS for work in _rollouts(model, sizes)]
    steps = [_short_step(model, sizes) for model in MODELS]
    steps.insert(1, replace(steps[0], context=sizes.contexts[1]))
    layers = ", ".join(f"{model.name} {model.sampled_layers} and {model.trained_layers}" for model in MODELS)
    return [
        f"Random weights. Layers in rollouts and in steps: {'one' if sizes.dry_run else layers}.\n",
        *_table("rollout tokens a second", rollouts, [PEER, VLLM, *OURS], by_name, "tokens_per_second", ",.0f"),
        *_table("a step's seconds", steps, [PEER, *OURS], by_name, "seconds", ".2f"),
        *_table("a step's peak GiB", steps, [PEER, *OURS], by_name, "peak_gib", ".1f"),
        *_describe_targets(by_name, sizes),
    ]


def _rollouts(model: Model, sizes: Sizes) -> list[Rollouts]:
    return [Rollouts(model, batch, context) for batch in sizes.batches for context in sizes.contexts]


def _short_step(model: Model, sizes: Sizes) -> Step:
    return Step(model, sizes.batches[1], sizes.contexts[0])


def _table(
    title: str, works: list[Any], contenders: list[Contender], by_name: dict[str, Result], key: str, style: str
) -> list[str]:
    lines = [f"| {title} | {' | '.join(each.name for each in contenders)} |", "|---" * (1 + len(contenders)) + "|"]
    for work in works:
        cells = [f"{work.model.name} {work.batch} x {work.context}"]
        for contender in contenders:
            result = by_name.get(work.name(contender), {"status": ""})
            cells.append(format(result[key], style) if result["status"] == "ok" else result["status"])
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


def _describe_targets(by_name: dict[str, Result], sizes: Sizes) -> list[str]:
    seconds = {name: result["seconds"] for name, result in by_name.items() if "seconds" in result}
    lines = ["| target | times as fast as the faster peer | wanted |", "|---|---|---|"]
    for work, contender, wanted in targets(sizes):
        peers = [seconds[work.name(peer)] for peer in (PEER, VLLM) if work.name(peer) in seconds]
        ratio = "not measured"
        if peers and work.name(contender) in seconds:
            ratio = f"{min(peers) / seconds[work.name(contender)]:.2f}"
        lines.append(f"| {work.name(contender)} | {ratio} | {wanted} |")
    return lines
