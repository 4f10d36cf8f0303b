"""The sampler of `--sampler vllm`.

The server stamps each token with the label of the weights that drew it. A label names a process and a step, so a
rollout is refused if it is stale, or if the server has been restarted or given to another run.
"""

import math
import secrets
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

from qarl.distributed.ranks import Ranks
from qarl.errors import StepFailed
from qarl.integrations.vllm.generation import sample
from qarl.integrations.vllm.server import Server, ServerError
from qarl.integrations.vllm.updater import Updater
from qarl.model.folder import ModelFolder
from qarl.records import Rollout
from qarl.sample.sampling import Sampling


class VllmSampler:
    exact = False

    def __init__(
        self, server: Server, updater: Updater | None, folder: ModelFolder, positions: int, batch: int, ranks: Ranks
    ) -> None:
        """Only the first rank has an `updater`. Each keeps up to `batch` responses on the server at once."""
        self.server, self.updater, self.folder, self.ranks = server, updater, folder, ranks
        self.positions, self.batch = positions, batch
        self.name = ranks.on_first(lambda: f"qarl-{secrets.token_hex(4)}")
        self.failure: str | None = None

    def load(self, version: int) -> None:
        """After the first, a failure waits for the next `stream`, so that the step before it can still be saved."""
        self.failure = self.ranks.on_first(lambda: self.updater.update(self._label(version)) if self.updater else None)

    def stream(
        self, prompts: list[list[int]], sampling: Sampling, version: int = 0
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Its end is collective: if the server fails one rank, all raise `StepFailed`."""
        failure = self.failure
        try:
            if prompts and not failure:
                yield from self._groups(prompts, sampling, version)
        except ServerError as error:
            failure = str(error)
        if cause := next(filter(None, self.ranks.gather(failure)), None):
            remedy = "See its log, mend it, and run this command again to resume."
            raise StepFailed(f"the vLLM server at {self.server.url} failed: {cause}. {remedy}")

    def close(self) -> None:
        if self.updater:
            self.updater.transfer.close()

    def _groups(
        self, prompts: list[list[int]], sampling: Sampling, version: int
    ) -> Iterator[tuple[int, list[Rollout]]]:
        if (needed := max(map(len, prompts)) + sampling.max_new_tokens) > self.positions:
            raise ServerError(f"a prompt and its response may take {needed} tokens, above its --max-model-len")

        def group(index: int) -> tuple[int, list[Rollout]]:
            return index, sample(
                self.server, self.folder, prompts[index], index, sampling, self._label(version), version
            )

        # This pool's threads do not hold up an exit, as those of `concurrent.futures` would.
        with ThreadPool(min(len(prompts), math.ceil(self.batch / sampling.samples))) as pool:
            yield from pool.imap_unordered(group, range(len(prompts)))

    def _label(self, version: int) -> str:
        return f"{self.name}-{version}"
