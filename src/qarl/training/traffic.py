"""An estimate of what the ranks send each other, made from the config alone."""

import math
from types import SimpleNamespace

from qarl.model.config import EMBEDDING, ModelConfig
from qarl.model.packing import micro_batches
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.training.memory import muon_shapes, packed_bytes
from qarl.training.settings import TrainSettings


def traffic(
    config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int, on_cpus: bool = False
) -> dict[str, float]:
    """The bytes that one rank sends in a step in which every response is of full length, and is trained."""
    trained = sum(map(math.prod, config.trained_shapes(settings.update.lora_rank).values()))
    updates = settings.loop.updates_per_step

    def replica(plan: Plan) -> float:
        coded = {name: scheme for name, scheme in plan.items() if name != EMBEDDING}
        rest = sum(
            math.prod(shape) for name, shape in config.shapes.items() if name.removesuffix(".weight") not in coded
        )
        return packed_bytes(config, coded) + 2 * rest + (4 * trained if settings.update.lora_rank else 0)

    sampled = replica(make_plan(config, settings.quant))
    weights = (
        updates * (replica(bf16_plan(config)) + sampled) if settings.update.learner == "bf16" else updates * sampled
    )
    dense = sum(math.prod(shape) for shape in muon_shapes(config, settings) if len(shape) == 2)
    responses = math.ceil(settings.loop.prompts_per_step * settings.loop.samples_per_prompt / updates / ranks)
    samples, response = settings.loop.samples_per_prompt, [0] * settings.sampling.max_new_tokens
    stand_ins = [
        SimpleNamespace(prompt_ids=[i // samples] * longest_prompt, token_ids=response) for i in range(responses)
    ]
    backwards = len(list(micro_batches(stand_ins, range(responses), settings.update.micro_batch_tokens)))
    whole = {
        "codes and scales": weights,
        # gloo's reduce-scatter is an all-reduce, which sends twice as much.
        "gradients": updates * backwards * 4 * trained * (2 if on_cpus else 1),
        # To a matrix's owner and back, in bf16. A CPU with no bf16 products uses fp32.
        "Muon": updates * 2 * (4 if on_cpus else 2) * dense / ranks,
    }
    return {name: size * (ranks - 1) / ranks for name, size in whole.items()}
