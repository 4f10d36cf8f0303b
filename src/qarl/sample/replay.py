"""Decode steps that are recorded once and replayed: on a GPU, a CUDA graph for each bucket of batch sizes.

A replay repeats launches on the addresses that it recorded. So a step is padded to its bucket and copied into that
bucket's buffers, and recordings last only as long as the cache and the weights that they were made with.

The device does not wait for the host between steps. It gets the page tables, positions and random numbers of several
steps at once, each step takes its tokens from the one before, and the host reads the results one step late.

On a CPU every row costs time, so nothing is padded, and the scheduler sees every step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cpu.recorder import CpuRecorder
from qarl.kernels.delta import States
from qarl.kernels.protocol import Recorder, Step
from qarl.model.transformer import Transformer
from qarl.records import PAGE_SIZE, Segment
from qarl.sample.sampling import Drawn, Sampling, draw

# The most steps between two visits to the scheduler. Padding has one page to write to, so it cannot take more.
MOST_STEPS = PAGE_SIZE
_SMALL_BUCKETS = (8, 16, 32, 64)


def bucket(rows: int) -> int:
    """The padded batch size: a small bucket, or a multiple of the largest. Few sizes mean few recordings."""
    for size in _SMALL_BUCKETS:
        if rows <= size:
            return size
    largest = _SMALL_BUCKETS[-1]
    return math.ceil(rows / largest) * largest


def most_steps(record: Recorder | None) -> int:
    """How many steps to run between two visits to the scheduler. Until the next, a row that ends is still computed,
    and a new request waits.
    """
    return 1 if isinstance(record, CpuRecorder) else MOST_STEPS


@dataclass(frozen=True)
class _Recording:
    """A recorded step, and the buffers that it reads."""

    batch: TokenBatch
    uniforms: Tensor
    replay: Step


class _Download:
    """A step's results on their way to the host. Reading them does not wait for the steps launched since."""

    def __init__(self, scores: Drawn, rows: int) -> None:
        parts = [part[:rows].to("cpu", non_blocking=True, copy=True) for part in scores]
        self._scores = type(scores)(*parts)
        self._arrival = torch.cuda.current_stream().record_event() if scores.tokens.is_cuda else None

    def wait(self) -> Drawn:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._scores


class ReplayedDecoder:
    def __init__(
        self,
        model: Transformer,
        caches: list[Tensor | States],
        sampling: Sampling,
        record: Recorder,
        spare_page: int,
        table_width: int,
    ) -> None:
        """Padding writes to `spare_page` and state slot 0. No sequence may have more pages than `table_width`."""
        self.sampling = sampling
        self._model = model
        self._caches = caches
        self._record = record
        self._on_cpu = isinstance(record, CpuRecorder)
        self._padding = Segment(tokens=[0], start=0, prompt_length=0, pages=[spare_page])
        self._table_width = table_width
        self._recordings: dict[int, _Recording] = {}

    @torch.inference_mode()
    def steps(self, segments: list[Segment], uniforms: np.ndarray) -> Iterator[Drawn]:
        """The next tokens of one-token segments, step by step. `uniforms` is [segments, steps]."""
        device = self._model.kernels.device
        rows, num_steps = uniforms.shape
        size = rows if self._on_cpu else bucket(rows)
        padded_segments = segments + [self._padding] * (size - rows)
        batch = TokenBatch.of(padded_segments, device, most_pages=self._table_width)
        layouts = batch.decode_layouts(num_steps)
        padded_uniforms = np.zeros((num_steps, size))
        padded_uniforms[:, :rows] = uniforms.T
        uniforms_by_step = torch.from_numpy(padded_uniforms).to(device)

        if size not in self._recordings:
            if self._on_cpu:
                self._recordings.clear()  # Each holds its own logits, and there are as many sizes as rows.
            self._recordings[size] = self._new_recording(size)
        recording = self._recordings[size]
        recording.batch.copy_(batch)

        downloads: list[_Download] = []
        for layout, step_uniforms in zip(layouts, uniforms_by_step, strict=True):
            recording.batch.layout.copy_(layout)
            recording.uniforms.copy_(step_uniforms)
            scores = recording.replay()
            recording.batch.tokens.copy_(scores.tokens)
            if self._model.config.is_recurrent and not downloads:
                recording.batch.continue_states()  # The first step may have read a prompt's.
            downloads.append(_Download(scores, rows))
            if len(downloads) > 1:
                yield downloads[-2].wait()
        yield downloads[-1].wait()

    def _new_recording(self, size: int) -> _Recording:
        # `step` must not refer to `self`: that cycle would keep the cache alive until garbage is collected.
        model, caches, sampling = self._model, self._caches, self.sampling
        device = model.kernels.device
        # Only padding: a recorder may run the step, and a state that took a token twice cannot be rewound.
        batch = TokenBatch.of([self._padding] * size, device, most_pages=self._table_width)
        uniforms = torch.zeros(size, dtype=torch.float64, device=device)

        def step() -> Drawn:
            hidden = model.forward(batch, caches, torch.arange(len(uniforms), device=device))
            return draw(model, model.logits(hidden), uniforms, sampling)

        return _Recording(batch, uniforms, self._record(cast(Step, step)))
