"""The sampler that `--sampler` names."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from qarl.distributed.ranks import Ranks
from qarl.errors import QarlError
from qarl.integrations.vllm.sampler import VllmSampler
from qarl.integrations.vllm.server import Server, ServerError
from qarl.integrations.vllm.starting import check, how_to_start
from qarl.integrations.vllm.transfer import FolderTransfer, NcclTransfer, Transfer
from qarl.integrations.vllm.updater import Updater
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_logprobs
from qarl.model.transformer import Transformer
from qarl.records import Rollout
from qarl.run.files import PARTIAL
from qarl.sample.generate import generate, stream
from qarl.sample.sampler import Sampler
from qarl.sample.sampling import Sampling
from qarl.settings import user_path
from qarl.training.settings import TrainSettings


@dataclass
class BuiltinSampler:
    model: Transformer
    folder: ModelFolder
    settings: TrainSettings
    exact = True

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
        return generate(self.model, self.folder, self.settings, prompts, sampling)

    def stream(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[tuple[int, list[Rollout]]]:
        return stream(self.model, self.folder, self.settings, prompts, sampling)

    def load(self, version: int) -> None:
        """It runs the model itself, so there is nothing to send."""

    def close(self) -> None:
        """It holds nothing between calls."""


def make_sampler(settings: TrainSettings, folder: ModelFolder, engine: BuiltinSampler, ranks: Ranks) -> Sampler:
    if settings.sampler == "builtin":
        return engine
    if "w4a8" in (settings.scheme, settings.head_scheme):
        raise QarlError("vLLM cannot replace the weights of a w4a8 layer. Use w4a16 or w8a8, or --sampler builtin.")
    assert settings.vllm_url
    server, updater = Server(settings.vllm_url, settings.vllm_timeout), None

    def connect() -> int:
        nonlocal updater
        updater, positions = _connect(server, settings, folder, lambda: engine.model)
        return positions

    positions = ranks.on_first(connect)
    return VllmSampler(server, updater, folder, positions, settings.rollout_batch, ranks)


def _connect(
    server: Server, settings: TrainSettings, folder: ModelFolder, model: Callable[[], Transformer]
) -> tuple[Updater, int]:
    """What sends the weights, in the way that the server was started for, and its longest sequence."""
    if importlib.util.find_spec("compressed_tensors") is None:
        raise QarlError("--sampler vllm needs a library. Install it: pip install 'qarl-rl[compressed-tensors]'")
    from qarl.export.live import LiveExport

    export, remedy = LiveExport(lambda: model().weights), how_to_start(folder, settings, server)
    try:
        served = check(server, folder, export.changes)
    except ServerError as error:
        raise QarlError(f"the vLLM server at {server.url} cannot be used: {error}. {remedy}") from None
    out = user_path(settings.out).resolve() / f"vllm.{os.getpid()}{PARTIAL}"
    transfer: Transfer = (
        NcclTransfer(server, export, model().weights.embedding.device)
        if served.transfer == "nccl"
        else FolderTransfer(server, export, folder, out)
    )
    score = torch.inference_mode()(lambda responses: response_logprobs(model(), responses, 1.0))
    return Updater(server, transfer, folder, score, remedy), served.positions
