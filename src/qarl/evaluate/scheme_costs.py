"""What each scheme costs a model: memory, distance from bf16, and the gap between sampler and learner."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch
from pydantic import Field
from torch import Tensor

from qarl.data.loading import DataSettings, load_training
from qarl.data.order import take
from qarl.data.prompts import encode_problems, prompt_room
from qarl.errors import QarlError
from qarl.kernels.protocol import Kernels
from qarl.kernels.select import select_kernels
from qarl.learn.mismatch import measure_gap
from qarl.learn.settings import UpdateSettings
from qarl.model.calibration import GIVEN_SCALES, UNCALIBRATED, Calibration
from qarl.model.folder import ModelFolder
from qarl.model.footprint import model_bytes, require_room
from qarl.model.layers import Moe
from qarl.model.packing import micro_batches, response_states, response_tokens
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import SCHEMES
from qarl.quant.settings import CacheName, QuantSettings, SchemeName
from qarl.records import Problem, Rollout
from qarl.sample.calibration import find_calibration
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
    """The learner's forward over some rollouts."""

    hidden: Tensor
    """The head's inputs. There is a row for each response token, as in `logprobs`."""
    logprobs: Tensor
    experts: Tensor | None
    """[tokens, layers, top k], sorted. Prompts' tokens are among them."""


@dataclass(frozen=True)
class _TokenValues:
    """What was measured of one scheme, token by token."""

    bf16_positions: Tensor
    """Where each token of the bf16 model's responses lies in its response, from 1. `kl` is measured on these."""
    kl: Tensor
    positions: Tensor
    """The same for the scheme's own responses, of which the rest are log-probs."""
    sampler: Tensor
    aligned_learner: Tensor
    bf16_learner: Tensor

    def summary(self, first: int, last: int) -> dict[str, Any]:
        """The figures of the tokens at these positions."""
        kl = self.kl[(first <= self.bf16_positions) & (self.bf16_positions <= last)]
        chosen = (first <= self.positions) & (self.positions <= last)

        def gap(learner: Tensor) -> dict[str, float] | None:
            return measure_gap([learner[chosen]], [self.sampler[chosen]]) if chosen.any() else None

        return {
            "tokens": int(chosen.sum()),
            "kl_from_bf16": kl.mean().item() if len(kl) else None,
            "aligned_learner": gap(self.aligned_learner),
            "bf16_learner": gap(self.bf16_learner),
        }


def measure_costs(model: str, settings: CostSettings) -> dict[str, Any]:
    """The JSON of `qarl mismatch`."""
    problems: Iterable[Problem] = [Problem(prompt, None) for prompt in PROMPTS]
    if settings.data.data:
        problems = load_training(settings.data, need_answer=False)
    folder = ModelFolder(model)
    plans = {}
    schemes_in_use = set()
    for name in _schemes(settings):
        plans[name] = make_plan(folder.config, QuantSettings.taken_from(settings.quant, scheme=name))
        schemes_in_use |= set(plans[name].values())
    kernels = select_kernels(settings.hardware.device, schemes_in_use)
    largest = max(model_bytes(folder.config, plan) for plan in plans.values())
    needed = largest + model_bytes(folder.config, bf16_plan(folder.config))
    require_room(kernels, needed, "comparing a scheme with bf16", "a smaller model")
    prompts = _draw_prompts(problems, folder, settings)

    comparison = _Comparison(folder, kernels, prompts, settings)
    costs = {}
    for name, plan in plans.items():
        logger.info("measuring %s", name)
        calibration = find_calibration(folder, QuantSettings.taken_from(settings.quant, scheme=name), kernels)
        costs[name] = comparison.costs(plan, calibration, settings.cache.for_scheme(name))
    return {
        "model": model,
        "kernels": kernels.name,
        "calibration": settings.quant.calibration,
        "prompts": len(prompts),
        "samples_per_prompt": settings.measuring.samples_per_prompt,
        "temperature": settings.measuring.temperature,
        "bf16_tokens": len(comparison.bf16_forward.logprobs),
        "schemes": costs,
    }


class _Comparison:
    """The bf16 model and its responses, against which each scheme is measured. One other model is held at a time."""

    def __init__(self, folder: ModelFolder, kernels: Kernels, prompts: list[list[int]], settings: CostSettings) -> None:
        self.folder = folder
        self.kernels = kernels
        self.prompts = prompts
        self.engine_settings = settings.engine
        self.sampling = Sampling.taken_from(settings.measuring, samples=settings.measuring.samples_per_prompt)

        logger.info("sampling %d responses in bf16", len(prompts) * self.sampling.samples)
        rounding = Calibration(dithers=settings.quant.calibration == "auto")
        self.bf16 = self._quantize(bf16_plan(folder.config), rounding, "bf16")
        self.bf16_rollouts = self._sample(self.bf16)
        self.bf16_forward = _forward(self.bf16, self.bf16_rollouts, self.sampling.temperature)

    def costs(self, plan: Plan, calibration: Calibration, kv_cache: CacheName) -> dict[str, Any]:
        temperature = self.sampling.temperature
        # A quantized checkpoint keeps its codes, with or without calibration.
        keeps_codes = any(key.endswith(GIVEN_SCALES) for key in calibration.tensors)
        plain_kl = None
        if calibration.dithers and not keeps_codes:
            plain_kl = self._kl(self._quantize(plan, UNCALIBRATED, kv_cache))
        if plan == self.bf16.weights.plan and kv_cache == self.bf16.kv_cache:
            model, rollouts = self.bf16, self.bf16_rollouts
            aligned_learner = bf16_learner = self.bf16_forward
        else:
            model = self._quantize(plan, calibration, kv_cache)
            rollouts = self._sample(model)
            aligned_learner = _forward(model, rollouts, temperature)
            bf16_learner = _forward(self.bf16, rollouts, temperature)

        values = _TokenValues(
            bf16_positions=_positions(self.bf16_rollouts),
            kl=self._kl(model),
            positions=_positions(rollouts),
            sampler=torch.cat([rollout.logprobs for rollout in rollouts]),
            aligned_learner=aligned_learner.logprobs,
            bf16_learner=bf16_learner.logprobs,
        )
        longest = max(len(rollout.token_ids) for rollout in self.bf16_rollouts + rollouts)
        by_position = []
        for first, last in _spans(longest):
            by_position.append({"first": first, "last": last, **values.summary(first, last)})
        return {
            "weight_bytes": model.weights.nbytes,
            "group_size": next((scheme.group for scheme in plan.values() if scheme.grouped), None),
            **values.summary(1, longest),
            "kl_without_calibration": (values.kl if plain_kl is None else plain_kl).mean().item(),
            "routed_differently": _routing_differences(aligned_learner.experts, bf16_learner.experts),
            "by_position": by_position,
        }

    def _kl(self, model: Transformer) -> Tensor:
        """Each token's KL from the bf16 model, on that one's responses."""
        temperature = self.sampling.temperature
        hidden = _forward(model, self.bf16_rollouts, temperature).hidden
        return _kl_divergences(self.bf16, self.bf16_forward.hidden, model, hidden, temperature)

    def _quantize(self, plan: Plan, calibration: Calibration, kv_cache: CacheName) -> Transformer:
        weights = Weights.quantize(self.folder.config, plan, self.kernels, self.folder, calibration=calibration)
        return Transformer(weights, kv_cache=kv_cache)

    def _sample(self, model: Transformer) -> list[Rollout]:
        return generate(model, self.folder, self.engine_settings, self.prompts, self.sampling)


def _draw_prompts(problems: Iterable[Problem], folder: ModelFolder, settings: CostSettings) -> list[list[int]]:
    measuring = settings.measuring
    room = prompt_room(folder.config.max_positions, measuring.max_new_tokens)
    encoded = encode_problems(problems, folder.tokenizer, settings.prompts, room)
    drawn = take(len(encoded), measuring.seed, 0, min(measuring.max_problems, len(encoded)))
    return [encoded[index][1] for index in drawn]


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
    moes = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Moe)]
    choices_by_layer: list[list[Tensor]] = [[] for _ in moes]
    for moe, choices in zip(moes, choices_by_layer, strict=True):
        moe.choices = choices
    states = []
    for batch in micro_batches(rollouts, range(len(rollouts)), UpdateSettings.parse({}).micro_batch_tokens):
        states.append(response_states(model, [rollouts[index] for index in batch]))
    for moe in moes:
        moe.choices = None

    hidden = torch.cat(states)
    logprobs = model.logprobs(hidden, response_tokens(rollouts, hidden.device), temperature).cpu()
    experts = None
    if moes:
        experts = torch.stack([torch.cat(choices) for choices in choices_by_layer], dim=1).sort().values
    return _Forward(hidden, logprobs, experts)


def _kl_divergences(p: Transformer, p_hidden: Tensor, q: Transformer, q_hidden: Tensor, temperature: float) -> Tensor:
    """KL(p || q) over the whole vocabulary, for each row."""

    def log_distribution(model: Transformer, hidden: Tensor) -> Tensor:
        return (model.logits(hidden).double() / model.divisor(temperature)).log_softmax(1)

    chunk_rows = max(1, _LOGITS_PER_CHUNK // p.config.vocab_size)
    divergences = []
    for p_rows, q_rows in zip(p_hidden.split(chunk_rows), q_hidden.split(chunk_rows), strict=True):
        log_p = log_distribution(p, p_rows)
        log_q = log_distribution(q, q_rows)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(1))
    return torch.cat(divergences).cpu()


def _routing_differences(experts: Tensor | None, other_experts: Tensor | None) -> dict[str, float] | None:
    """The shares of tokens, and of pairs of a token and a layer, that two models send to different experts."""
    if experts is None or other_experts is None:
        return None
    differs = (experts != other_experts).any(2)
    return {
        "tokens": differs.any(1).double().mean().item(),
        "token_layer_pairs": differs.double().mean().item(),
    }


def _positions(rollouts: list[Rollout]) -> Tensor:
    return torch.cat([torch.arange(1, len(rollout.token_ids) + 1) for rollout in rollouts])


def _spans(longest: int) -> Iterator[tuple[int, int]]:
    """Positions 1 to 16, 17 to 32, 33 to 64, and so on."""
    first, last = 1, _FIRST_SPAN
    while first <= longest:
        yield first, min(last, longest)
        first, last = last + 1, 2 * last
