"""An estimate of a run's peak memory, made from the config alone, and the refusal of a run that cannot fit."""

import math
from collections import Counter

import psutil

from qarl.distributed.ranks import ALONE, Ranks
from qarl.errors import QarlError
from qarl.kernels.autograd import LOGITS_KEPT, LOGITS_PER_CHUNK
from qarl.kernels.cores import memory_limit
from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig, block_of
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.model.specs import LayerSpec, MoeSpec
from qarl.records import PAGE_SIZE, pages_for
from qarl.sample.settings import HOST_CACHE_GIB
from qarl.training.settings import TrainSettings

GIB = 2**30
# Python, torch and transformers.
_RUNTIME = 0.5 * GIB
# Changes that save memory, the least intrusive first.
_SAVINGS: dict[str, dict[str, object]] = {
    "--recompute-activations": {"recompute_activations": True},
    "--micro-batch-tokens 256": {"micro_batch_tokens": 256},
    "--kv-cache-gib 0.5": {"kv_cache_gib": 0.5},
    "--optimizer muon": {"optimizer": "muon"},
    "--lora-rank 16": {"lora_rank": 16},
}


def estimate(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int = 1) -> dict[str, float]:
    """One rank's bytes at the peak, by what holds them."""
    total, trained = sum(map(math.prod, config.shapes.values())), config.trained_shapes(settings.update.lora_rank)
    count = sum(map(math.prod, trained.values()))
    muon = sum(map(math.prod, muon_shapes(config, settings)))
    sampled = learned = packed_bytes(config, make_plan(config, settings.quant))
    if settings.update.learner == "bf16":
        learned = packed_bytes(config, bf16_plan(config))
    # A rank's share of the sampler's old codes stays until the step ends, to count those that changed.
    packed = sampled * (1 + 1 / ranks) + learned * (
        (settings.update.learner == "bf16") + bool(settings.objective.kl_coef)
    )
    if settings.update.learner == "bf16" or settings.sampler.sampler != "builtin":
        # The sampler's log-probs are not the learner's, so the learner keeps its last weights to compute old ones.
        packed += learned
    update = _update(config, settings, longest_prompt, ranks) + (_unsharded(trained) if ranks > 1 else 0)
    return {
        "runtime": _RUNTIME,
        "masters and gradients": (8 * count + (config.stored_bytes * total if settings.update.lora_rank else 0))
        / ranks,
        "optimizer": (2 * muon + 8 * (count - muon)) / ranks,
        "quantized weights": packed + 2 * config.vocabulary * config.hidden_size,
        "cache or activations": max(_cache(config, settings, longest_prompt, ranks), update),
    }


def check_memory(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: Ranks = ALONE) -> None:
    def need(settings: TrainSettings) -> float:
        return sum(estimate(config, settings, longest_prompt, ranks.size).values())

    free = select_kernels(settings.hardware.device).free_memory()
    room = min(ranks.gather(available_memory(ranks.on_this_host) if free is None else free))
    if need(settings) <= room:
        return
    flags, leaner = [], settings
    for flag, change in _SAVINGS.items():
        if room < need(leaner) and need(changed := leaner.changed(**change)) < need(leaner):
            flags.append(flag)
            leaner = changed
    remedy = f"It would fit with {' '.join(flags)}" if need(leaner) <= room else "Use a smaller model or more memory"
    where = f" on each of its {ranks.size} ranks" if ranks.size > 1 else ""
    raise QarlError(
        f"this run needs about {need(settings) / GIB:.1f} GiB{where}, and {room / GIB:.1f} GiB is available. "
        f"{remedy}. --no-memory-check tries anyway."
    )


def available_memory(sharers: int = 1) -> float:
    """What this process holds and could still get, within its container's limit, as one of `sharers` alike."""
    room = psutil.virtual_memory().available / sharers + psutil.Process().memory_info().rss
    return min(room, memory_limit() / sharers)


def muon_shapes(config: ModelConfig, settings: TrainSettings) -> list[tuple[int, ...]]:
    if settings.optimizer.optimizer != "muon":
        return []
    return list(
        (config.trained_shapes(settings.update.lora_rank) if settings.update.lora_rank else config.projections).values()
    )


def packed_bytes(config: ModelConfig, plan: Plan) -> float:
    return sum(
        math.prod(config.shapes[f"{name}.weight"])
        * (scheme.weights.bits / 8 + (2 / scheme.group if scheme.group else 0))
        for name, scheme in plan.items()
    )


def _unsharded(trained: dict[str, tuple[int, ...]]) -> float:
    """A block's whole gradient, and the buffers of its sum across ranks and of the last block's."""
    blocks: Counter[str] = Counter()
    for name, shape in trained.items():
        blocks[block_of(name)] += math.prod(shape)
    return 4 * 4 * max(blocks.values())


def _cache(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int) -> float:
    prompts = math.ceil(settings.loop.prompts_per_step / ranks)
    responses = min(prompts * settings.loop.samples_per_prompt, settings.engine.rollout_batch)
    pages = prompts * pages_for(longest_prompt) + responses * pages_for(settings.sampling.max_new_tokens)
    # By default a GPU's cache shrinks to what is free, so no more than this is needed there either.
    budget = settings.engine.kv_cache_gib or HOST_CACHE_GIB
    return min(budget * GIB, pages * PAGE_SIZE * sum(4 * layer.mixer.heads.qkv_sizes[1] for layer in config.layers))


def _update(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int) -> float:
    whole_step = settings.loop.prompts_per_step * (
        longest_prompt + settings.loop.samples_per_prompt * settings.sampling.max_new_tokens
    )
    tokens = max(
        min(settings.update.micro_batch_tokens, whole_step / ranks), longest_prompt + settings.sampling.max_new_tokens
    )
    per_layer = [_activation_bytes(layer, config.hidden_size) for layer in config.layers]
    kept = 4 * config.hidden_size * len(config.layers) if settings.update.recompute_activations else sum(per_layer)
    logits = 4 * min(tokens * config.vocabulary, LOGITS_KEPT + LOGITS_PER_CHUNK)
    dequantized = 6 * max(map(math.prod, config.shapes.values()))
    return tokens * (kept + 3 * max(per_layer)) + logits + dequantized


def _activation_bytes(layer: LayerSpec, hidden_size: int) -> int:
    """What one layer keeps of one token for the backward."""
    q_size, k_size, v_size = layer.mixer.heads.qkv_sizes
    attention = 2 * (2 * q_size + k_size + v_size)
    if layer.mixer.qk_norm:
        attention += 4 * (q_size + k_size)
    mlp = 6 * layer.mlp.intermediate_size
    if isinstance(layer.mlp, MoeSpec):
        mlp = layer.mlp.top_k * (mlp + 4 * hidden_size)
    # Each of the two norms keeps its fp32 input and its bf16 output.
    norms = 12 * hidden_size
    return norms + attention + mlp
