"""What each scheme costs a model: memory, distance from bf16, and the gap between sampler and learner."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch
from pydantic import Field
from torch import Tensor

from qarl.data.loading import DataSettings, load_training
from qarl.data.order import take
from qarl.data.prompts import encode_problems, prompt_room
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.learn.mismatch import measure_gap
from qarl.learn.settings import UpdateSettings
from qarl.model.folder import ModelFolder
from qarl.model.layers import Moe
from qarl.model.packing import micro_batches, response_states
from qarl.model.plan import bf16_plan, make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import SCHEMES
from qarl.quant.settings import QuantSettings, SchemeName
from qarl.records import Problem, Rollout
from qarl.sample.generate import generate
from qarl.sample.policy_settings import PolicySettings
from qarl.sample.sampling import Sampling
from qarl.sample.settings import MOST_SAMPLES, SamplingSettings
from qarl.settings import OneOrMore

logger = logging.getLogger(__name__)

PROMPTS = (
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours at that speed? Think step by step.",
    "Solve 3x + 7 = 5x - 9, and explain each step.",
    "Write a Python function that returns the second largest number in a list.",
    "Why does ice float on water?",
    "A shop sells pens at 3 for $2. Mia buys 12 and pays with a $20 note. What is her change? Show your work.",
    "Explain why the sum of two odd numbers is always even.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Compare travelling by bicycle and by bus in a large city.",
)
_LOGITS_PER_CHUNK = 1 << 22
_FIRST_SPAN = 16


class MeasuringSettings(SamplingSettings):
    schemes: OneOrMore[SchemeName] = Field(list(get_args(SchemeName)), min_length=1)
    max_problems: int = Field(len(PROMPTS), gt=0)
    """How many prompts to use. They are drawn by --seed."""
    samples_per_prompt: int = Field(1, gt=0, le=MOST_SAMPLES)
    """Responses to each prompt."""
    max_new_tokens: int = Field(64, gt=0)
    """The longest response, in tokens."""
    temperature: float = Field(1.0, gt=0, le=1e4)
    """The sampling temperature, at which everything is measured."""


@dataclass(frozen=True)
class CostSettings(PolicySettings):
    data: DataSettings
    measuring: MeasuringSettings


@dataclass(frozen=True)
class _Forward:
    hidden: Tensor
    """A row for each response token, as are `logprobs`."""
    logprobs: Tensor
    experts: Tensor | None
    """[tokens, layers, top k], sorted. Prompts' tokens are among them."""


def measure_costs(model: str, settings: CostSettings) -> dict[str, Any]:
    """The JSON of `qarl mismatch`. Only the bf16 model and one other are in memory at a time."""
    problems = (
        load_training(settings.data, need_answer=False) if settings.data.data else [Problem(p, None) for p in PROMPTS]
    )
    folder = ModelFolder(model)
    config = folder.config
    plans = {
        name: make_plan(config, QuantSettings.taken_from(settings.quant, scheme=name)) for name in _schemes(settings)
    }
    kernels = select_kernels(settings.hardware.device, [scheme for plan in plans.values() for scheme in plan.values()])
    room = prompt_room(config.positions, settings.measuring.max_new_tokens)
    encoded = encode_problems(problems, folder.tokenizer, settings.prompts, room)
    prompts = [
        encoded[i][1]
        for i in take(len(encoded), settings.measuring.seed, 0, min(settings.measuring.max_problems, len(encoded)))
    ]
    sampling = Sampling.taken_from(settings.measuring, samples=settings.measuring.samples_per_prompt)

    def sample(sampler: Transformer) -> list[Rollout]:
        return generate(sampler, folder, settings.engine, prompts, sampling)

    logger.info("sampling %d responses in bf16", len(prompts) * sampling.samples)
    bf16 = Transformer(Weights.quantize(config, bf16_plan(config), kernels, folder))
    common = sample(bf16)
    reference = _forward(bf16, common, settings.measuring.temperature)

    def costs(name: SchemeName) -> dict[str, Any]:
        logger.info("measuring %s", name)
        if plans[name] == bf16_plan(config):
            quantized, rollouts, on_common, aligned, baseline = bf16, common, reference, reference, reference
        else:
            quantized = Transformer(Weights.quantize(config, plans[name], kernels, folder))
            rollouts = sample(quantized)
            on_common = _forward(quantized, common, settings.measuring.temperature)
            aligned, baseline = (
                _forward(learner, rollouts, settings.measuring.temperature) for learner in (quantized, bf16)
            )
        kl = _divergences(bf16, reference.hidden, quantized, on_common.hidden, settings.measuring.temperature)
        sampled = torch.cat([rollout.logprobs for rollout in rollouts])

        def figures(first: int, last: int) -> dict[str, Any]:
            shared, own = _within(common, first, last), _within(rollouts, first, last)
            return {
                "tokens": int(own.sum()),
                "kl_from_bf16": kl[shared].mean().item() if shared.any() else None,
                "aligned_learner": measure_gap([aligned.logprobs[own]], [sampled[own]]) if own.any() else None,
                "bf16_learner": measure_gap([baseline.logprobs[own]], [sampled[own]]) if own.any() else None,
            }

        longest = max(len(rollout.token_ids) for rollout in common + rollouts)
        return {
            "weight_bytes": quantized.weights.nbytes,
            "group_size": next((scheme.group for scheme in plans[name].values() if scheme.grouped), None),
            **figures(1, longest),
            "routed_differently": _rerouted(aligned.experts, baseline.experts),
            "by_position": [{"first": a, "last": b, **figures(a, b)} for a, b in _spans(longest)],
        }

    return {
        "model": model,
        "kernels": kernels.name,
        "prompts": len(prompts),
        "samples_per_prompt": sampling.samples,
        "temperature": settings.measuring.temperature,
        "bf16_tokens": len(reference.logprobs),
        "schemes": {name: costs(name) for name in plans},
    }


def _schemes(settings: CostSettings) -> list[SchemeName]:
    """Those that are named, or else all that the device can run."""
    if "schemes" in settings.measuring.model_fields_set:
        return settings.measuring.schemes
    # Leaving a scheme out would not mend a refusal of the device or of the head.
    select_kernels(settings.hardware.device, [SCHEMES[settings.quant.head_scheme]])
    runnable = []
    for name in settings.measuring.schemes:
        try:
            select_kernels(settings.hardware.device, [SCHEMES[name]])
            runnable.append(name)
        except QarlError as refusal:
            logger.warning("%s is left out: %s", name, refusal)
    return runnable


@torch.no_grad()
def _forward(model: Transformer, rollouts: list[Rollout], temperature: float) -> _Forward:
    """The learner's forward, in its micro-batches."""
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Moe)]
    choices: list[list[Tensor]] = [[] for _ in mixtures]
    for mixture, chosen in zip(mixtures, choices, strict=True):
        mixture.choices = chosen
    batches = micro_batches(rollouts, range(len(rollouts)), UpdateSettings.parse({}).micro_batch_tokens)
    hidden = torch.cat([response_states(model, [rollouts[i] for i in batch]) for batch in batches])
    for mixture in mixtures:
        mixture.choices = None
    tokens = torch.tensor([token for rollout in rollouts for token in rollout.token_ids], device=hidden.device)
    experts = torch.stack([torch.cat(chosen) for chosen in choices], dim=1).sort().values if choices else None
    return _Forward(hidden, model.logprobs(hidden, tokens, temperature).cpu(), experts)


def _divergences(p: Transformer, p_rows: Tensor, q: Transformer, q_rows: Tensor, temperature: float) -> Tensor:
    """KL(p || q) over the whole vocabulary, for each row."""
    size, parts = max(1, _LOGITS_PER_CHUNK // p.config.vocabulary), []
    for chunks in zip(p_rows.split(size), q_rows.split(size), strict=True):
        log_p, log_q = (
            (model.logits(rows).double() / model.divisor(temperature)).log_softmax(1)
            for model, rows in zip((p, q), chunks, strict=True)
        )
        parts.append((log_p.exp() * (log_p - log_q)).sum(1))
    return torch.cat(parts).cpu()


def _rerouted(ours: Tensor | None, theirs: Tensor | None) -> dict[str, float] | None:
    if ours is None or theirs is None:
        return None
    differs = (ours != theirs).any(2)
    return {"tokens": differs.any(1).double().mean().item(), "token_layer_pairs": differs.double().mean().item()}


def _within(rollouts: list[Rollout], first: int, last: int) -> Tensor:
    positions = torch.cat([torch.arange(1, len(rollout.token_ids) + 1) for rollout in rollouts])
    return (first <= positions) & (positions <= last)


def _spans(longest: int) -> Iterator[tuple[int, int]]:
    """Positions 1 to 16, 17 to 32, 33 to 64, and so on."""
    first, last = 1, _FIRST_SPAN
    while first <= longest:
        yield first, min(last, longest)
        first, last = last + 1, 2 * last
