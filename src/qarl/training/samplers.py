"""The sampler that `--sampler` names."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.integrations.vllm.nccl import NcclTransfer
from qarl.integrations.vllm.sampler import VllmSampler
from qarl.integrations.vllm.server import Server, ServerError
from qarl.integrations.vllm.starting import check, how_to_start
from qarl.integrations.vllm.transfer import FolderTransfer, Transfer
from qarl.integrations.vllm.updater import Updater
from qarl.learn.learner import Learner
from qarl.learn.state import LearnerState
from qarl.model.packing import response_logprobs
from qarl.records import Problem, Rollout
from qarl.run.files import PARTIAL
from qarl.sample.episodes import Episodes
from qarl.sample.policy import Policy
from qarl.sample.sampler import Sampler
from qarl.sample.sampling import Sampling
from qarl.settings import user_path
from qarl.training.settings import TrainSettings


@dataclass
class BuiltinSampler:
    policy: Policy
    episodes: Episodes | None = None
    exact: bool = True

    def stream(
        self, prompts: list[list[int]], sampling: Sampling, problems: Sequence[Problem] = ()
    ) -> Iterator[tuple[int, list[Rollout]]]:
        return self.policy.stream(prompts, sampling, problems, self.episodes)

    def load(self, version: int) -> None:
        """A learner's policy always has the newest weights, so there is nothing to send."""

    def close(self) -> None:
        """It holds nothing between calls."""


def make_sampler(settings: TrainSettings, learner: Learner, episodes: Episodes | None = None) -> Sampler:
    if settings.sampler.sampler == "builtin":
        return BuiltinSampler(learner.policy, episodes)
    if "w4a8" in (settings.quant.scheme, settings.quant.head_scheme):
        raise QarlError("vLLM cannot replace the weights of a w4a8 layer. Use w4a16 or w8a8, or --sampler builtin.")
    if learner.state.folder.config.is_recurrent:
        raise QarlError("--sampler vllm does not take a model with recurrent layers. Use --sampler builtin.")
    assert settings.sampler.vllm_url
    server = Server(settings.sampler.vllm_url, settings.sampler.vllm_timeout)
    state = learner.state
    updater = None

    def connect() -> int:
        """Only the first rank sends weights, so only it has an updater."""
        nonlocal updater
        updater, positions = _connect(server, settings, state)
        return positions

    positions = state.ranks.on_first(connect)
    return VllmSampler(server, updater, state.folder, positions, settings.engine.rollout_batch, state.ranks)


def _connect(server: Server, settings: TrainSettings, state: LearnerState) -> tuple[Updater, int]:
    """What sends the weights, in the way that the server was started for, and its longest sequence."""
    if importlib.util.find_spec("compressed_tensors") is None:
        raise QarlError("--sampler vllm needs a library. Install it: pip install 'qarl-rl[compressed-tensors]'")
    from qarl.export.live import LiveExport

    export = LiveExport(lambda: state.sampler_model().weights)
    remedy = how_to_start(state.folder, settings.quant, server)
    try:
        served = check(server, state.folder, export.changes)
    except ServerError as error:
        raise QarlError(f"the vLLM server at {server.url} cannot be used: {error}. {remedy}") from None

    transfer: Transfer
    if served.transfer == "nccl":
        transfer = NcclTransfer(server, export, state.sampler_model().kernels.device)
    else:
        out = user_path(settings.run.out).resolve() / f"vllm.{os.getpid()}{PARTIAL}"
        transfer = FolderTransfer(server, export, state.folder, out)

    @torch.inference_mode()
    def score(rollouts: list[Rollout]) -> list[Tensor]:
        return response_logprobs(state.sampler_model(), rollouts, temperature=1.0)

    return Updater(server, transfer, state.folder, score, remedy), served.positions
