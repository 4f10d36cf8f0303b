"""A quantized model to sample from and to score with: what `qarl.load` returns, and `learner.policy`."""

import operator
import os
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from qarl.data.messages import read_prompt
from qarl.data.prompts import as_messages, encode_prompt
from qarl.episodes.host import Host
from qarl.episodes.settings import MAX_OBSERVATION_CHARS, EpisodeSettings, under_our_name
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.footprint import require_room_to_sample
from qarl.model.packing import response_logprobs
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.records import Problem, Prompt, Rollout, Sequence
from qarl.rewards.settings import RewardSettings
from qarl.sample.calibration import find_calibration
from qarl.sample.episodes import Episodes
from qarl.sample.generate import generate, in_order, stream
from qarl.sample.policy_settings import PolicySettings, inherited
from qarl.sample.sampling import Sampling
from qarl.user_code import UserFunction


class Policy:
    def __init__(
        self, folder: ModelFolder, settings: PolicySettings, model: Callable[[], Transformer], top_logprobs: int = 0
    ) -> None:
        """`model` gives the present weights, so a learner's policy is never stale.

        `top_logprobs` is how many of the likeliest tokens `generate` reports, for a learner whose loss needs them.
        """
        self._folder = folder
        self._settings = settings
        self._model = model
        self._top_logprobs = top_logprobs

    @staticmethod
    def of(folder: ModelFolder, settings: PolicySettings) -> "Policy":
        """The policy of the folder's own weights."""
        model = load_model(folder, settings)
        return Policy(folder, settings, lambda: model)

    def generate(
        self,
        prompts: Iterable[Prompt | Iterable[int] | Mapping[str, Any]],
        samples: int = 8,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: str | Iterable[str] = (),
        tools: UserFunction | list[UserFunction] | None = None,
        environment: UserFunction | None = None,
        environment_factory: UserFunction | None = None,
        max_turns: int | None = None,
        max_observation_chars: int = MAX_OBSERVATION_CHARS,
        reward_timeout: float | None = None,
    ) -> list[Rollout]:
        """`samples` rollouts of each prompt, prompt by prompt. A prompt is text, messages or token ids.

        With `tools` or an `environment`, each rollout is an episode. A prompt is then text, messages, or a row for the
        environment: a dict of "prompt" and other columns.
        """
        sampling = Sampling.parse(
            {
                "samples": samples,
                "max_new_tokens": max_new_tokens,
                "temperature": temperature,
                "seed": seed,
                "ignore_eos": ignore_eos,
                "top_k": top_k,
                "top_p": top_p,
                "stop": stop,
                "top_logprobs": self._top_logprobs,
            }
        )
        episode_keywords = {
            "tools": tools,
            "environment": environment,
            "environment_factory": environment_factory,
            "max_turns": max_turns,
            "max_observation_chars": max_observation_chars,
        }
        episode_settings = EpisodeSettings.parse(under_our_name(episode_keywords))
        if isinstance(prompts, str):
            prompts = [prompts]
        if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
            raise QarlError(f"prompts cannot be {prompts!r:.60}. Give a list of texts, message lists or id lists.")
        if not episode_settings.user_code:
            return self._generate_responses(list(prompts), sampling)

        problems = [_as_problem(prompt) for prompt in prompts]
        encoded = [self._encode(problem.prompt) for problem in problems]
        rewards = RewardSettings.parse({"reward": [], "reward_timeout": reward_timeout})
        with closing(Host(episode_settings, rewards)) as host:
            episodes = Episodes(host, self._folder, self._settings.prompts)
            return in_order(self.stream(encoded, sampling, problems, episodes))

    def stream(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        problems: abc.Sequence[Problem] = (),
        episodes: Episodes | None = None,
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """For qarl's own commands: each prompt's index and rollouts, as soon as they are complete."""
        if episodes:
            return episodes.stream(self._model(), self._settings.engine, problems, prompts, sampling)
        return stream(self._model(), self._folder, self._settings.engine, prompts, sampling)

    @torch.no_grad()
    def logprobs(self, prompt_ids: Iterable[int], token_ids: Iterable[int], temperature: float = 1.0) -> Tensor:
        """The log-prob of each of `token_ids` after the prompt, by the training forward: a 1-D fp32 tensor."""
        temperature = Sampling.parse({"temperature": temperature}).temperature
        sequence = Sequence(_as_ids(prompt_ids), _as_ids(token_ids))
        self._folder.config.check_tokens(sequence.prompt_ids, len(sequence.token_ids))
        if not sequence.token_ids:
            return torch.empty(0, dtype=torch.float32)
        self._folder.config.check_tokens(sequence.token_ids)
        return response_logprobs(self._model(), [sequence], temperature)[0]

    def _generate_responses(self, prompts: list[Any], sampling: Sampling) -> list[Rollout]:
        """Single turns, each with its conversation. A prompt of token ids adds no message to that."""
        encoded = [self._encode(prompt) for prompt in prompts]
        rollouts = generate(self._model(), self._folder, self._settings.engine, encoded, sampling)
        for index, rollout in enumerate(rollouts):
            prompt = _as_prompt(prompts[index // sampling.samples])
            if prompt is not None:
                rollout.messages.extend(as_messages(prompt, self._settings.prompts))
            rollout.messages.append({"role": "assistant", "content": rollout.raw_text})
        return rollouts

    def _encode(self, prompt: Any) -> list[int]:
        if (text_or_messages := _as_prompt(prompt)) is not None:
            return encode_prompt(text_or_messages, self._folder.tokenizer, self._settings.prompts)
        if isinstance(prompt, Mapping | int):
            raise QarlError(f"{prompt!r:.60} is not a prompt. Put one prompt's messages or ids in a list of their own.")
        return _as_ids(prompt)


def load(model: str | os.PathLike[str], scheme: str | None = None, **settings: Any) -> Policy:
    """Load a hub model, a model folder or a run folder, with any settings of quantization, prompts and the engine.

    A run folder, or one that `Learner.save` wrote, brings its own scheme and settings. Otherwise the scheme is w8a8.
    """
    given = given_settings(model, scheme, settings)
    values = inherited(model, PolicySettings.fields(), given)
    parsed = PolicySettings.parse(values)
    return Policy.of(ModelFolder(os.fspath(model)), parsed)


def load_model(folder: ModelFolder, settings: PolicySettings) -> Transformer:
    """The folder's own weights, quantized and ready to sample from."""
    _ = folder.tokenizer  # A damaged one is reported before the weights are read.
    plan = make_plan(folder.config, settings.quant)
    kernels = select_kernels(settings.hardware.device, plan.values())
    require_room_to_sample(folder.config, plan, kernels)
    calibration = find_calibration(folder, settings.quant, kernels)
    weights = Weights.quantize(folder.config, plan, kernels, folder, calibration=calibration)
    return Transformer(weights, kv_cache=settings.kv_cache)


def given_settings(model: object, scheme: str | None, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings among the arguments of `qarl.load` or `qarl.Learner`."""
    if not isinstance(model, str | os.PathLike):
        raise QarlError(f"the model cannot be a {type(model).__name__}. Give a hub name or a folder's path.")
    if "max_prompt_tokens" in settings:
        raise QarlError("max_prompt_tokens skips problems of a data set, and a policy skips no prompt. Leave it out.")
    return settings if scheme is None else settings | {"scheme": scheme}


def _as_prompt(value: Any) -> Prompt | None:
    """Text or messages. None for anything else, such as token ids."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return read_prompt("the prompt", list(value))
    return value if isinstance(value, str) else None


def _as_problem(value: Any) -> Problem:
    row = dict(value) if isinstance(value, Mapping) else {"prompt": value}
    prompt = _as_prompt(row.get("prompt"))
    if prompt is None:
        raise QarlError(f'an episode cannot start from {value!r:.60}. Give text, messages, or a dict with a "prompt".')
    return Problem(prompt, None, row)


def _as_ids(ids: Any) -> list[int]:
    try:
        return [operator.index(id) for id in ids]
    except TypeError:
        raise QarlError(f"{ids!r:.60} is not a list of token ids. Give text, messages or whole numbers.") from None
