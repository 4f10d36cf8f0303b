"""The memory that a model's weights take, from its config alone, and the refusal of a card that cannot hold them.

These are floors: what is refused here could never load. training/memory.py estimates a whole run.
"""

import math

from qarl.distributed.ranks import ALONE, Ranks
from qarl.errors import QarlError
from qarl.kernels.protocol import Kernels
from qarl.model.config import ModelConfig
from qarl.model.plan import Plan
from qarl.quant.formats import BF16


def packed_bytes(config: ModelConfig, plan: Plan) -> float:
    """The size of the codes, and of the bf16 scales of groups. Those of whole rows are too few to count."""
    total = 0.0
    for name, scheme in plan.items():
        bytes_per_weight = scheme.weights.bits / 8
        if scheme.group:
            bytes_per_weight += 2 / scheme.group
        total += math.prod(config.shapes[f"{name}.weight"]) * bytes_per_weight
    return total


def model_bytes(config: ModelConfig, plan: Plan) -> float:
    """The packed weights, and the embedding unless it is the head too."""
    if config.tie_word_embeddings and plan[config.head].weights is BF16:
        return packed_bytes(config, plan)
    return packed_bytes(config, plan) + 2 * config.vocab_size * config.hidden_size


def require_room(kernels: Kernels, needed: float, purpose: str, remedy: str, ranks: Ranks = ALONE) -> None:
    """Refuse a card with fewer than `needed` bytes free. All ranks call this together."""
    free = kernels.free_memory()
    if free is None:
        return
    free = min(ranks.gather(free))
    if needed > free:
        raise QarlError(
            f"{purpose} needs at least {needed / 2**30:.3g} GiB, and the GPU has {free / 2**30:.3g} GiB free. "
            f"Use {remedy}, a larger card or --device cpu."
        )


def require_room_to_sample(config: ModelConfig, plan: Plan, kernels: Kernels) -> None:
    require_room(kernels, model_bytes(config, plan), "this model", "a --scheme with fewer bits, a smaller model")
