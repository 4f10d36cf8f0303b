"""Decode steps that are recorded once and replayed: on a GPU, a CUDA graph for each bucket of batch sizes.

A replay repeats launches on the addresses that it recorded. So a step is padded to its bucket and copied into that
bucket's buffers, and recordings last only as long as the cache and the weights that they were made with.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.protocol import Recorder, Scores, Step
from qarl.model.transformer import Transformer
from qarl.records import Segment
from qarl.sample.sampling import Sampling, draw

_SMALLEST, _WIDEST_GAP = 8, 64


def bucket(rows: int) -> int:
    """Powers of two, and then multiples of the last. Few sizes mean few recordings."""
    gap = min(_WIDEST_GAP, max(_SMALLEST, 1 << (rows - 1).bit_length()))
    return -(-rows // gap) * gap


@dataclass(frozen=True)
class _Recording:
    batch: TokenBatch
    uniforms: Tensor
    replay: Step


class ReplayedDecoder:
    def __init__(
        self, model: Transformer, caches: list[Tensor], sampling: Sampling, record: Recorder, spare: int, longest: int
    ) -> None:
        """Padding writes its keys to the `spare` page. No sequence has more pages than `longest`."""
        self._model, self._caches, self._sampling, self._record = model, caches, sampling, record
        self._padding, self._longest = Segment([0], 0, 1, [spare]), longest
        self._recordings: dict[int, _Recording] = {}

    def step(self, segments: list[Segment], uniforms: list[float]) -> Scores:
        """The next token of each one-token segment. Read the result before the next step."""
        size = bucket(len(segments))
        missing = size - len(segments)
        batch = TokenBatch.of(segments + [self._padding] * missing, torch.device("cpu"), most_pages=self._longest)
        numbers = torch.tensor(uniforms + [0.0] * missing, dtype=torch.float64)
        if recording := self._recordings.get(size):
            recording.batch.copy_(batch)
            recording.uniforms.copy_(numbers)
        else:
            recording = self._recordings[size] = self._make(batch, numbers)
        return Scores(*(part[: len(segments)] for part in recording.replay()))

    def _make(self, batch: TokenBatch, uniforms: Tensor) -> _Recording:
        model, caches, sampling, device = self._model, self._caches, self._sampling, self._model.kernels.device
        batch, uniforms = batch.to(device), uniforms.to(device)

        def step() -> Scores:
            hidden = model.forward(batch, caches, torch.arange(len(uniforms), device=device))
            return draw(model, model.logits(hidden), uniforms, sampling)

        return _Recording(batch, uniforms, self._record(step))
