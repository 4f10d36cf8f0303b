"""A quantized model to sample from and to score with: what `qarl.load` returns."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.kernels.settings import DeviceSettings
from qarl.model.folder import ModelFolder, local_path
from qarl.model.packing import response_logprobs
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.records import Prompt, Rollout
from qarl.run.identity import stored_settings
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings


class PolicySettings(EngineSettings, PromptSettings, QuantSettings, DeviceSettings):
    """All that makes a model into a sampler. `qarl eval` and `qarl mismatch` build on it."""


class _Response(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]


class Policy:
    def __init__(self, folder: ModelFolder, settings: PolicySettings) -> None:
        self._folder, self._settings = folder, settings
        plan = make_plan(folder.config, settings)
        self._model = Transformer(
            Weights.quantize(folder.config, plan, select_kernels(settings.device, plan.values()), folder)
        )

    def generate(
        self,
        prompts: Sequence[Prompt | Sequence[int]],
        samples: int = 8,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
    ) -> list[Rollout]:
        """`samples` rollouts of each prompt, prompt by prompt. A prompt is text, messages or token ids."""
        sampling = Sampling.parse(
            {"samples": samples, "max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
            | {"ignore_eos": ignore_eos, "top_k": top_k, "top_p": top_p, "stop": stop}
        )
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
            raise QarlError(f"prompts cannot be {prompts!r:.60}. Give a list of texts, message lists or id lists.")
        return generate(
            self._model, self._folder, self._settings, [self._encode(prompt) for prompt in prompts], sampling
        )

    @torch.no_grad()
    def logprobs(self, prompt_ids: Sequence[int], token_ids: Sequence[int], temperature: float = 1.0) -> Tensor:
        """The log-prob of each of `token_ids` after the prompt, by the training forward: a 1-D fp32 tensor."""
        temperature = Sampling.parse({"temperature": temperature}).temperature
        response = _Response(_as_ids(prompt_ids), _as_ids(token_ids))
        self._model.config.check_tokens(response.prompt_ids, len(response.token_ids))
        if not response.token_ids:
            return torch.empty(0, dtype=torch.float32)
        self._model.config.check_tokens(response.token_ids)
        return response_logprobs(self._model, [response], temperature)[0]

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) or (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict)):
            return encode_prompt(
                prompt if isinstance(prompt, str) else list(prompt), self._folder.tokenizer, self._settings
            )
        if isinstance(prompt, Mapping | int):
            raise QarlError(f"{prompt!r:.60} is not a prompt. Put one prompt's messages or ids in a list of their own.")
        return _as_ids(prompt)


def load(model: str | Path, scheme: str = "w8a8", **settings: Any) -> Policy:
    """Load a hub model, a model folder or a run folder, with any settings of quantization, prompts and the engine."""
    if not isinstance(model, str | os.PathLike):
        raise QarlError(f"the model cannot be a {type(model).__name__}. Give a hub name or a folder's path.")
    if "max_prompt_tokens" in settings:
        raise QarlError("max_prompt_tokens skips problems of a data set, and a policy skips no prompt. Leave it out.")
    values = PolicySettings.parse(inherited(model, PolicySettings.model_fields, {"scheme": scheme, **settings}))
    return Policy(ModelFolder(os.fspath(model)), values)


def inherited(model: str | Path, names: Iterable[str], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and for a run folder the run's own values of `names`. Quantization carries over only with its scheme."""
    folder = local_path(model)
    stored = stored_settings(folder) if folder else {}
    if given.get("scheme", stored.get("scheme")) != stored.get("scheme"):
        names = set(names) - QuantSettings.model_fields.keys()
    # A run is often read on another machine than the one that made it.
    return {name: stored[name] for name in names if name in stored and name != "device"} | given


def _as_ids(ids: Any) -> list[int]:
    try:
        return [operator.index(id) for id in ids]
    except TypeError:
        raise QarlError(f"{ids!r:.60} is not a list of token ids. Give text, messages or whole numbers.") from None
