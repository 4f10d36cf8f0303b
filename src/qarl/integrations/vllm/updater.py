"""An update of the server's weights: whole, tried again if it fails, and checked."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.integrations.vllm.generation import sample
from qarl.integrations.vllm.server import Server, ServerError, ServerStuck
from qarl.integrations.vllm.transfer import Transfer
from qarl.model.folder import ModelFolder
from qarl.records import Rollout
from qarl.sample.sampling import Sampling

logger = logging.getLogger(__name__)

ATTEMPTS = 3
UNFINISHED = "qarl-unfinished"
"""The label during an update. It outlasts one that fails, so that the next knows, in whichever process."""

_PROBE_TEXT = "Once upon a time, there was"
PROBE_SAMPLING = Sampling.parse({"samples": 4, "max_new_tokens": 16, "ignore_eos": True})
# The mean over the probe's tokens. This is about twice the most that experiments/int8_sums.py finds in w8a8.
_MOST_GAP = 0.6


def probe_prompt(folder: ModelFolder) -> list[int]:
    return folder.tokenizer.encode(_PROBE_TEXT)[:8]


@dataclass
class Updater:
    server: Server
    transfer: Transfer
    folder: ModelFolder
    score: Callable[[list[Rollout]], list[Tensor]]
    """Our own log-probs, on the weights that are sent."""
    how_to_start: str
    has_worked: bool = False

    def update(self, label: str) -> str | None:
        """Why the last attempt failed, or None if one worked. If no update has ever worked, the cause is raised."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._attempt(label)
            except ServerStuck as error:
                cause = str(error)
                break
            except ServerError as error:
                cause = str(error)
                logger.warning("attempt %d of %d to send vLLM the weights failed: %s.", attempt, ATTEMPTS, cause)
            else:
                self.has_worked = True
                return None
        if self.has_worked:
            return f"it did not take the weights: {cause}"
        raise QarlError(f"the vLLM server at {self.server.url} did not take the weights: {cause}. {self.how_to_start}")

    def _attempt(self, label: str) -> None:
        server = self.server
        # Pausing ends whatever is being sampled, and empties the prefix cache.
        server.post("/pause?mode=abort&clear_cache=true")
        after_failure = server.get("/weight_info") == {"weight_version": UNFINISHED}
        server.post("/update_weight_version", new_version=UNFINISHED)
        self.transfer.send(after_failure)
        server.post("/update_weight_version", new_version=label)
        server.post("/resume")
        if after_failure or not self.has_worked:
            self._probe(label)

    def _probe(self, label: str) -> None:
        """vLLM does not say if a tensor was missing or misread, so its log-probs must."""
        rollouts = sample(self.server, self.folder, probe_prompt(self.folder), 0, PROBE_SAMPLING, label)
        ours = torch.cat(self.score(rollouts))
        theirs = torch.cat([rollout.logprobs for rollout in rollouts])
        gap = (ours - theirs).abs().mean()
        # Written this way round so that NaN fails.
        if not gap <= _MOST_GAP:
            raise ServerError(f"given the same weights, its log-probs differ from ours by {gap:.2f} on average")
