"""The sampler of `--sampler vllm`.

The server stamps each token with the label of the weights that drew it. A label names a process and a step, so a
rollout is refused if it is stale, or if the server has been restarted or given to another run.
"""

import math
import secrets
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool

from qarl.distributed.ranks import Ranks
from qarl.errors import StepFailed
from qarl.integrations.vllm.generation import sample
from qarl.integrations.vllm.server import Server, ServerError
from qarl.integrations.vllm.updater import Updater
from qarl.model.folder import ModelFolder
from qarl.records import Problem, Rollout
from qarl.sample.sampling import Sampling


class VllmSampler:
    exact = False

    def __init__(
        self, server: Server, updater: Updater | None, folder: ModelFolder, positions: int, batch: int, ranks: Ranks
    ) -> None:
        """`positions` is the server's longest sequence, and each rank keeps up to `batch` responses there at once.

        Only the first rank has an `updater`.
        """
        self.server = server
        self.updater = updater
        self.folder = folder
        self.positions = positions
        self.batch = batch
        self.ranks = ranks
        self.name = ranks.on_first(lambda: f"qarl-{secrets.token_hex(4)}")
        self.version = 0
        self.failure: str | None = None

    @property
    def label(self) -> str:
        """What the server calls the weights that were loaded last."""
        return f"{self.name}-{self.version}"

    def load(self, version: int) -> None:
        """Send the current weights. Rollouts have this `version` from now on.

        After the first load, a failure is raised by the next `stream`, so that the step before it can still be saved.
        """
        self.version = version
        self.failure = self.ranks.on_first(self._update)

    def stream(
        self, prompts: list[list[int]], sampling: Sampling, problems: Sequence[Problem] = ()
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Every rank must run this to its end: if the server fails one rank, all raise `StepFailed`."""
        failure = self.failure
        if prompts and not failure:
            try:
                yield from self._groups(prompts, sampling)
            except ServerError as error:
                failure = str(error)
        for cause in self.ranks.gather(failure):
            if cause:
                remedy = "See its log, mend it, and run this command again to resume."
                raise StepFailed(f"the vLLM server at {self.server.url} failed: {cause}. {remedy}")

    def close(self) -> None:
        if self.updater:
            self.updater.transfer.close()

    def _update(self) -> str | None:
        assert self.updater is not None
        return self.updater.update(self.label)

    def _groups(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[tuple[int, list[Rollout]]]:
        longest = max(map(len, prompts)) + sampling.max_new_tokens
        if longest > self.positions:
            raise ServerError(f"a prompt and its response may take {longest} tokens, above its --max-model-len")

        def sample_group(index: int) -> tuple[int, list[Rollout]]:
            rollouts = sample(self.server, self.folder, prompts[index], index, sampling, self.label, self.version)
            return index, rollouts

        groups_at_once = min(len(prompts), math.ceil(self.batch / sampling.samples))
        # This pool's threads do not hold up an exit, as those of `concurrent.futures` would.
        with ThreadPool(groups_at_once) as pool:
            yield from pool.imap_unordered(sample_group, range(len(prompts)))
