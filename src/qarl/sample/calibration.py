"""The calibration that a model gets: a run's own, a quantized checkpoint's scales, a cached one, or a new one."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qarl.calibrate import store
from qarl.calibrate.layers import calibrate, is_smoothed, takes_feedback
from qarl.calibrate.prompts import OPENINGS, QUESTIONS
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.distributed.ranks import ALONE, Ranks
from qarl.errors import QarlError
from qarl.kernels.protocol import Kernels
from qarl.model.calibration import GIVEN_SCALES, Calibration
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.footprint import model_bytes, require_room
from qarl.model.plan import Plan, make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import BF16
from qarl.quant.settings import QuantSettings
from qarl.run.identity import CONFIG, RECORD, Identity, stored_settings
from qarl.run.origin import CALIBRATION_CHECKSUM
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings
from qarl.settings import only

logger = logging.getLogger(__name__)

# How many tokens the model writes, for each channel of its hidden state. A covariance needs more than sizes do.
_TOKENS_TO_SMOOTH = 1
_TOKENS_TO_FEED_BACK = 10
_MOST_TOKENS = 8192


def find_calibration(
    folder: ModelFolder, settings: QuantSettings, kernels: Kernels, run: Path | None = None, ranks: Ranks = ALONE
) -> Calibration:
    """This rank's part of it. `run` is the folder whose own calibration is used if it fits: by default, the model's."""
    plan = make_plan(folder.config, settings)
    whole = Calibration()

    def find() -> None:
        nonlocal whole
        whole = _find_whole(folder, settings, plan, kernels, run or _run_of(folder))

    # Only the first rank looks, since another machine's calibration would differ by rounding.
    ranks.on_first(find)
    return replace(whole.shared(ranks, kernels.device), dithers=settings.calibration == "auto")


def _find_whole(folder: ModelFolder, settings: QuantSettings, plan: Plan, kernels: Kernels, run: Path) -> Calibration:
    config = folder.config
    if own := _copy_of_run(run, config, settings, plan):
        return own
    if given := _given_scales(folder, plan):
        return store.with_checksum(given)
    has_use = any(is_smoothed(plan[name]) or takes_feedback(plan[name]) for name in config.projections)
    if settings.calibration == "auto" and has_use:
        return _cached_or_new(folder, plan, kernels)
    return Calibration()


def _run_of(folder: ModelFolder) -> Path:
    """A run keeps its calibration beside its model/, and a saved learner in the model's own folder."""
    path = folder.path
    is_in_run = path.name == "model" and (path.parent / CONFIG).exists() and not (path / RECORD).exists()
    return path.parent if is_in_run else path


def _copy_of_run(run: Path, config: ModelConfig, settings: QuantSettings, plan: Plan) -> Calibration | None:
    """The calibration that `run` was trained with, if it has one for this plan."""
    stored = stored_settings(run)
    if stored.get("calibration") != settings.calibration or CALIBRATION_CHECKSUM not in Identity.read(run).fingerprints:
        return None
    own_plan = make_plan(config, QuantSettings.parse(only(stored, QuantSettings.model_fields)))
    if any(own_plan[name] != plan[name] for name in config.projections):
        return None
    copy = store.read_copy(run)
    if own_plan[config.head] == plan[config.head]:
        return copy
    head_scales = f"{config.head}.weight{GIVEN_SCALES}"
    return store.with_checksum({key: tensor for key, tensor in copy.tensors.items() if key != head_scales})


def _given_scales(folder: ModelFolder, plan: Plan) -> dict[str, Tensor]:
    """A quantized checkpoint's own scales, if it holds each projection as the plan quantizes it. Otherwise none."""
    if not folder.quantization:
        return {}
    stored_plan = make_plan(folder.config, QuantSettings.parse(folder.quantization))
    kept = []
    for name, scheme in plan.items():
        stored = stored_plan[name]
        if scheme.weights is BF16:
            continue
        if (scheme.weights, scheme.group) == (stored.weights, stored.group):
            kept.append(f"{name}.weight")
        elif name != folder.config.head:
            logger.warning(
                "%s is quantized in another way. Its weights are rounded again, which adds error.", folder.name
            )
            return {}
    return {name + GIVEN_SCALES: folder.scales(name) for name in kept}


def _cached_or_new(folder: ModelFolder, plan: Plan, kernels: Kernels) -> Calibration:
    entry = store.cache_entry(folder, plan)
    if cached := store.read_cached(entry):
        return cached
    logger.info("Calibrating %s on text that it writes. This is done once; --calibration none skips it.", folder.name)
    started = time.monotonic()
    texts = _write_texts(folder, plan, kernels)
    calibration = store.with_checksum(calibrate(folder, plan, kernels, texts))
    store.write_cached(entry, calibration)
    logger.info("Calibrated in %.0f s.", time.monotonic() - started)
    return calibration


def _write_texts(folder: ModelFolder, plan: Plan, kernels: Kernels) -> list[list[int]]:
    """Prompts with their responses. The model writes them in plain w8a8, which is fast and half the size of bf16."""
    config = folder.config
    needs_covariance = any(takes_feedback(plan[name]) for name in config.projections)
    tokens_per_channel = _TOKENS_TO_FEED_BACK if needs_covariance else _TOKENS_TO_SMOOTH
    num_tokens = min(tokens_per_channel * config.hidden_size, _MOST_TOKENS)

    # The longest prompt, and the longest response. A narrow model needs little text.
    room = min(config.max_positions // 2, config.hidden_size // 4)
    prompts = [ids[:room] for ids in _prompts(folder)]
    length = min(math.ceil(num_tokens / len(prompts)), room)
    sampling = Sampling.parse({"max_new_tokens": length, "ignore_eos": True})
    writer_plan = make_plan(config, QuantSettings.parse({"scheme": "w8a8", "head_scheme": "w8a8"}))
    require_room(kernels, model_bytes(config, writer_plan), "calibrating this model", "--calibration none")
    model = Transformer(Weights.quantize(config, writer_plan, kernels, folder))
    engine = EngineSettings.parse({"cuda_graphs": False})
    rollouts = generate(model, None, engine, prompts, sampling)
    return [rollout.prompt_ids + rollout.token_ids for rollout in rollouts]


def _prompts(folder: ModelFolder) -> list[list[int]]:
    """Questions and openings, mixed evenly."""
    openings_per_question = len(OPENINGS) // len(QUESTIONS)
    prompts = []
    for index, question in enumerate(QUESTIONS):
        # A chat template that needs the user's own variables may fail. The openings are then enough.
        with suppress(QarlError):
            prompts.append(encode_prompt(question, folder.tokenizer, PromptSettings.parse({})))
        for opening in OPENINGS[index * openings_per_question : (index + 1) * openings_per_question]:
            prompts.append(folder.tokenizer.encode(opening))
    return prompts
