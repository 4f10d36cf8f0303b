"""An estimate of what the ranks send each other, made from the config alone."""

import math

from qarl.model.config import EMBEDDING, ModelConfig
from qarl.model.footprint import packed_bytes
from qarl.model.packing import micro_batches
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.records import Sequence
from qarl.training.memory import count_weights, muon_shapes
from qarl.training.settings import TrainSettings


def traffic(
    config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int, on_cpus: bool = False
) -> dict[str, float]:
    """The bytes that one rank sends in a step in which every response is of full length, and is trained."""
    lora_rank = settings.update.lora_rank
    weights = _gathered_bytes(config, make_plan(config, settings.quant), lora_rank)
    if settings.update.learner == "bf16":
        weights += _gathered_bytes(config, bf16_plan(config), lora_rank)

    # Gradients are summed in fp32. gloo's reduce-scatter is an all-reduce, which sends twice as much.
    num_trained = count_weights(config.trained_shapes(lora_rank).values())
    num_sums = 1
    if settings.update.gradient_sync != "update":
        num_sums = _backwards_per_update(settings, longest_prompt, ranks)
    gradients = num_sums * 4 * num_trained * (2 if on_cpus else 1)

    # A dense matrix goes to its owner and back, in bf16. A CPU with no bf16 products uses fp32.
    num_dense = count_weights(shape for shape in muon_shapes(config, settings) if len(shape) == 2)
    muon = 2 * (4 if on_cpus else 2) * num_dense / ranks

    per_update = {"codes and scales": weights, "gradients": gradients, "Muon": muon}
    updates = settings.loop.updates_per_step
    # A rank does not send its own share to itself.
    return {name: updates * size * (ranks - 1) / ranks for name, size in per_update.items()}


def _gathered_bytes(config: ModelConfig, plan: Plan, lora_rank: int) -> float:
    """What the ranks gather to quantize one version: codes and scales, the rest in bf16, and any LoRA factors."""
    as_codes = {name: scheme for name, scheme in plan.items() if name != EMBEDDING}
    total = packed_bytes(config, as_codes)
    for name, shape in config.shapes.items():
        if name.removesuffix(".weight") not in as_codes:
            total += 2 * math.prod(shape)
    if lora_rank:
        total += 4 * count_weights(config.trained_shapes(lora_rank).values())
    return total


def _backwards_per_update(settings: TrainSettings, longest_prompt: int, ranks: int) -> int:
    """Counted by packing one rank's share of stand-in responses."""
    loop = settings.loop
    num_responses = math.ceil(loop.prompts_per_step * loop.samples_per_prompt / loop.updates_per_step / ranks)
    num_prompts = math.ceil(num_responses / loop.samples_per_prompt)
    response = [0] * settings.sampling.max_new_tokens
    stand_ins = []
    for prompt in range(num_prompts):
        stand_ins += [Sequence([prompt] * longest_prompt, response)] * loop.samples_per_prompt
    batches = micro_batches(stand_ins, range(num_responses), settings.update.micro_batch_tokens)
    return len(list(batches))
