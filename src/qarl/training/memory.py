"""An estimate of a run's peak memory, made from the config alone, and the refusal of a run that cannot fit."""

import math
from collections import Counter
from collections.abc import Iterable

import psutil
import torch

from qarl.distributed.ranks import ALONE, Ranks
from qarl.errors import QarlError
from qarl.kernels.cores import memory_limit
from qarl.kernels.delta import CHECKPOINT_TOKENS, DeltaHeads
from qarl.kernels.lm_head import LOGITS_KEPT, LOGITS_PER_CHUNK, TALL_CHUNK_ROWS
from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig, block_of
from qarl.model.footprint import packed_bytes
from qarl.model.plan import bf16_plan, make_plan
from qarl.model.specs import AttentionSpec, DeltaNetSpec, LayerSpec, MoeSpec, Shape
from qarl.quant.formats import CACHE_FORMATS
from qarl.records import pages_for
from qarl.sample.cache_size import CacheSize
from qarl.sample.settings import HOST_CACHE_GIB
from qarl.training.settings import TrainSettings

GIB = 2**30
# Python, torch and transformers.
_RUNTIME = 0.5 * GIB
# An allowance for what NCCL takes on each GPU, outside torch, once ranks first communicate.
_NCCL_BUFFERS = 2 * GIB
# The share of a GPU's memory, and of a host's, that a run may be estimated to fill by holding whole gradients.
_GPU_SHARE = 0.85
_HOST_SHARE = 0.5
# Changes that save memory, the least intrusive first.
_SAVINGS: dict[str, dict[str, object]] = {
    "--gradient-sync micro-batch": {"gradient_sync": "micro-batch"},
    "--recompute-activations": {"recompute_activations": True},
    "--micro-batch-tokens 256": {"micro_batch_tokens": 256},
    "--kv-cache-gib 0.5": {"kv_cache_gib": 0.5},
    "--optimizer muon": {"optimizer": "muon"},
    "--lora-rank 16": {"lora_rank": 16},
}


def estimate(
    config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int = 1, on_gpus: bool = False
) -> dict[str, float]:
    """One rank's bytes at the peak, by what holds them."""
    trained_shapes = config.trained_shapes(settings.update.lora_rank)
    num_trained = count_weights(trained_shapes.values())
    masters = 8 * num_trained  # Each is an fp32 value and an fp32 gradient.
    if settings.update.lora_rank:
        masters += config.stored_bytes * count_weights(config.shapes.values())

    # Muon keeps one bf16 moment of a weight, and AdamW two in fp32.
    num_muon = count_weights(muon_shapes(config, settings))
    optimizer = 2 * num_muon + 8 * (num_trained - num_muon)

    # The cache is released before the update, so only the larger of the two counts.
    cache = _cache_bytes(config, settings, longest_prompt, ranks)
    if on_gpus or ranks > 1:
        cache -= 4 * num_trained / ranks  # The gradients are freed while sampling.
    update = _update_bytes(config, settings, longest_prompt, ranks, on_gpus)
    if ranks > 1 and settings.update.gradient_sync == "update":
        # The whole gradient is summed once the last micro-batch's activations are gone.
        update = 4 * num_trained + max(update, _reduction_bytes(trained_shapes))
    elif ranks > 1:
        update += _reduction_bytes(trained_shapes)
    return {
        "runtime": _RUNTIME + (_NCCL_BUFFERS if on_gpus and ranks > 1 else 0),
        "masters and gradients": masters / ranks,
        "optimizer": optimizer / ranks,
        "quantized weights": _quantized_bytes(config, settings, ranks) + _calibration_bytes(config, settings) / ranks,
        "cache or activations": max(cache, update),
    }


def settle_gradient_sync(
    config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int, on_gpus: bool, capacity: float
) -> TrainSettings:
    """Replace `--gradient-sync auto` by its choice, for ranks that each have `capacity` bytes.

    The choice changes the order of sums. It goes by all the memory and not by what is free, so that runs repeat.
    """
    if settings.update.gradient_sync != "auto":
        return settings
    once = settings.changed(gradient_sync="update")
    need = sum(estimate(config, once, longest_prompt, ranks, on_gpus).values())
    has_room = need <= capacity * (_GPU_SHARE if on_gpus else _HOST_SHARE)
    if has_room and settings.update.backward == "auto":
        return once
    return settings.changed(gradient_sync="micro-batch")


def least_capacity(device: torch.device, ranks: Ranks) -> float:
    """The least memory that any rank has, free or not."""
    if device.type == "cuda":
        capacity: float = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity = min(psutil.virtual_memory().total, memory_limit()) / ranks.on_this_host
    return min(ranks.gather(capacity))


def check_memory(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: Ranks = ALONE) -> None:
    """Refuse a run that would not fit, and name the flags with which it would."""
    free: float | None = select_kernels(settings.hardware.device).free_memory()
    on_gpus = free is not None

    def need(settings: TrainSettings) -> float:
        return sum(estimate(config, settings, longest_prompt, ranks.size, on_gpus).values())

    if free is None:
        free = available_memory(ranks.on_this_host)
    room = min(ranks.gather(free))
    if need(settings) <= room:
        return

    remedy = "Use a smaller model or more memory"
    flags = []
    leaner = settings
    for flag, change in _SAVINGS.items():
        changed = leaner.changed(**change)
        if need(changed) < need(leaner):
            flags.append(flag)
            leaner = changed
        if need(leaner) <= room:
            remedy = f"It would fit with {' '.join(flags)}"
            break
    where = f" on each of its {ranks.size} ranks" if ranks.size > 1 else ""
    raise QarlError(
        f"this run needs about {need(settings) / GIB:.1f} GiB{where}, and {room / GIB:.1f} GiB is available. "
        f"{remedy}. --no-memory-check tries anyway."
    )


def available_memory(num_processes: int = 1) -> float:
    """What this process holds and could still get, within its container's limit, as one of several alike."""
    held = psutil.Process().memory_info().rss
    room = held + psutil.virtual_memory().available / num_processes
    return min(room, memory_limit() / num_processes)


def count_weights(shapes: Iterable[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes)


def muon_shapes(config: ModelConfig, settings: TrainSettings) -> list[Shape]:
    """The shapes of the parameters that Muon updates."""
    if settings.optimizer.optimizer != "muon":
        return []
    if settings.update.lora_rank:
        return list(config.trained_shapes(settings.update.lora_rank).values())
    return list(config.projections.values())


def _quantized_bytes(config: ModelConfig, settings: TrainSettings, ranks: int) -> float:
    """Every version of the weights that is held at once."""
    embedding = 2 * config.vocab_size * config.hidden_size
    samplers = packed_bytes(config, make_plan(config, settings.quant))
    # A rank's share of the sampler's old codes stays until the step ends, to count those that changed.
    total = embedding + samplers + samplers / ranks

    in_bf16 = settings.update.learner == "bf16"
    learners = packed_bytes(config, bf16_plan(config)) if in_bf16 else samplers
    if in_bf16:
        total += learners
    if settings.objective.kl_coef:
        total += learners  # The reference model.
    if in_bf16 or settings.sampler.sampler != "builtin":
        # The sampler's log-probs are not the learner's, so the learner keeps its last weights to compute old ones.
        total += learners
    return total


def _calibration_bytes(config: ModelConfig, settings: TrainSettings) -> float:
    """A calibrated 4-bit projection keeps an int8 offset for each weight, and a bf16 scale for each group."""
    if settings.quant.calibration == "none":
        return 0
    plan = make_plan(config, settings.quant)
    total = 0.0
    for name, shape in config.projections.items():
        if group := plan[name].group:
            total += math.prod(shape) * (1 + 2 / group)
    return total


def _reduction_bytes(trained_shapes: dict[str, Shape]) -> float:
    """Four fp32 copies of the largest block: its whole gradient, and FSDP2's buffers for its sum and the last one's."""
    block_sizes: Counter[str] = Counter()
    for name, shape in trained_shapes.items():
        block_sizes[block_of(name)] += math.prod(shape)
    return 4 * 4 * max(block_sizes.values())


def _cache_bytes(config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int) -> float:
    prompts = math.ceil(settings.loop.prompts_per_step / ranks)
    responses = min(prompts * settings.loop.samples_per_prompt, settings.engine.rollout_batch)
    pages = prompts * pages_for(longest_prompt) + responses * pages_for(settings.longest_response)
    # By default a GPU's cache shrinks to what is free, so no more than this is needed there either.
    budget = (settings.engine.kv_cache_gib or HOST_CACHE_GIB) * GIB
    return CacheSize.within(budget, config, CACHE_FORMATS[settings.kv_cache], pages, prompts + responses).nbytes


def _update_bytes(
    config: ModelConfig, settings: TrainSettings, longest_prompt: int, ranks: int, on_gpus: bool
) -> float:
    """What the forward and the backward of one micro-batch take."""
    longest_response = settings.longest_response
    group_tokens = longest_prompt + settings.loop.samples_per_prompt * longest_response
    own_tokens = settings.loop.prompts_per_step * group_tokens / ranks
    # A micro-batch holds at least one whole sequence.
    tokens = max(min(settings.update.micro_batch_tokens, own_tokens), longest_prompt + longest_response)

    by_layer = [_activation_bytes(layer, config.hidden_size) for layer in config.layers]
    kept = sum(by_layer)
    if settings.update.recompute_activations:
        kept = 4 * config.hidden_size * len(config.layers)  # Only each layer's fp32 input.
    working = 3 * max(by_layer) * tokens
    num_prompts = tokens / (longest_prompt + longest_response)
    for layer in config.layers:
        if isinstance(layer.mixer, DeltaNetSpec):
            working = max(working, _scan_bytes(layer.mixer.heads, tokens, num_prompts))
    logits = 4 * min(tokens * config.vocab_size, LOGITS_KEPT + LOGITS_PER_CHUNK)
    if on_gpus and settings.update.backward == "auto":
        logits = 2 * 4 * min(tokens, TALL_CHUNK_ROWS) * config.vocab_size
    # The backward unpacks one weight at a time, to at most bf16, and dequantizes it, to at most fp32.
    dequantized = 6 * max(math.prod(shape) for shape in config.shapes.values())
    return tokens * kept + working + logits + dequantized


def _activation_bytes(layer: LayerSpec, hidden_size: int) -> int:
    """What one layer keeps of one token for the backward."""
    mlp = 6 * layer.mlp.intermediate_size
    if isinstance(layer.mlp, MoeSpec):
        mlp = layer.mlp.top_k * (mlp + 4 * hidden_size) + 6 * layer.mlp.shared_size
    # Each norm keeps its fp32 input and its bf16 output.
    norms = [layer.norm_before_mixer, layer.norm_after_mixer, layer.norm_before_mlp, layer.norm_after_mlp]
    num_norms = len(norms) - norms.count(None)
    return 6 * hidden_size * num_norms + _mixer_bytes(layer.mixer) + mlp


def _mixer_bytes(mixer: AttentionSpec | DeltaNetSpec) -> int:
    if isinstance(mixer, DeltaNetSpec):
        # q, k, v, z and the result, in bf16. No state is kept: the backward scans again.
        return 2 * (mixer.heads.qkv_size + 2 * mixer.heads.value_size)
    q_size, k_size, v_size = mixer.heads.qkv_sizes
    total = 2 * (2 * q_size + k_size + v_size)
    if mixer.qk_norm:
        total += 4 * (q_size + k_size)
    if mixer.output_gate:
        total += 2 * q_size
    return total


def _scan_bytes(heads: DeltaHeads, tokens: float, num_prompts: float) -> float:
    """What the backward of one recurrent layer takes while it runs."""
    # A state and its gradient, for each checkpoint and for each prompt.
    num_states = 2 * (tokens / CHECKPOINT_TOKENS + num_prompts)
    trace = 4 * 2 * (heads.qkv_size + heads.value_size)
    gradients = 4 * 2 * heads.num_value_heads * (heads.key_dim + heads.value_dim)
    return num_states * heads.state_bytes + tokens * (trace + gradients)
