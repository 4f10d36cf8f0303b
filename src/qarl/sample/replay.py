"""Decode steps that are recorded once and replayed: on a GPU, a CUDA graph for each bucket of batch sizes.

A replay repeats launches on the addresses that it recorded. So a step is padded to its bucket and copied into that
bucket's buffers, and recordings last only as long as the cache and the weights that they were made with.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.protocol import Recorder, Scores, Step
from qarl.model.transformer import Transformer
from qarl.records import Segment
from qarl.sample.sampling import Sampling, draw

_SMALL_BUCKETS = (8, 16, 32, 64)


def bucket(rows: int) -> int:
    """The padded batch size: a small bucket, or a multiple of the largest. Few sizes mean few recordings."""
    for size in _SMALL_BUCKETS:
        if rows <= size:
            return size
    largest = _SMALL_BUCKETS[-1]
    return math.ceil(rows / largest) * largest


@dataclass(frozen=True)
class _Recording:
    """A recorded step, and the buffers that it reads."""

    batch: TokenBatch
    uniforms: Tensor
    replay: Step


class ReplayedDecoder:
    def __init__(
        self,
        model: Transformer,
        caches: list[Tensor],
        sampling: Sampling,
        record: Recorder,
        spare_page: int,
        table_width: int,
    ) -> None:
        """Padding writes its keys to `spare_page`. No sequence may have more pages than `table_width`."""
        self.sampling = sampling
        self._model = model
        self._caches = caches
        self._record = record
        self._padding = Segment(tokens=[0], start=0, prompt_length=1, pages=[spare_page])
        self._table_width = table_width
        self._recordings: dict[int, _Recording] = {}

    def step(self, segments: list[Segment], uniforms: list[float]) -> Scores:
        """The next token of each one-token segment. Read the result before the next step."""
        rows = len(segments)
        size = bucket(rows)
        padded_segments = segments + [self._padding] * (size - rows)
        padded_uniforms = torch.tensor(uniforms + [0.0] * (size - rows), dtype=torch.float64)
        batch = TokenBatch.of(padded_segments, torch.device("cpu"), most_pages=self._table_width)

        if size in self._recordings:
            self._recordings[size].batch.copy_(batch)
            self._recordings[size].uniforms.copy_(padded_uniforms)
        else:
            self._recordings[size] = self._new_recording(batch, padded_uniforms)
        scores = self._recordings[size].replay()
        return Scores(scores.tokens[:rows], scores.logprobs[:rows], scores.entropy[:rows])

    def _new_recording(self, batch: TokenBatch, uniforms: Tensor) -> _Recording:
        # `step` must not refer to `self`: that cycle would keep the cache alive until garbage is collected.
        model, caches, sampling = self._model, self._caches, self.sampling
        device = model.kernels.device
        batch = batch.to(device)
        uniforms = uniforms.to(device)

        def step() -> Scores:
            hidden = model.forward(batch, caches, torch.arange(len(uniforms), device=device))
            return draw(model, model.logits(hidden), uniforms, sampling)

        return _Recording(batch, uniforms, self._record(step))
