"""The engine's tensors: the cache, one forward over it, and the drawing of tokens."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.model.transformer import Transformer
from qarl.quant.formats import CACHE_FORMATS
from qarl.records import Segment, TopLogprobs
from qarl.sample.cache_size import CacheSize
from qarl.sample.replay import ReplayedDecoder, most_steps
from qarl.sample.sampling import Drawn, RankedScores, Sampling, draw
from qarl.sample.settings import HOST_CACHE_GIB, EngineSettings

# The cache's share of a device's free memory. The rest is for activations, logits and CUDA graphs.
_CACHE_SHARE = 0.8


class Draw(NamedTuple):
    """A token to be drawn: from which row of the forward, with which random number, and how."""

    row: int
    uniform: float
    sampling: Sampling


class Token(NamedTuple):
    id: int
    logprob: float
    entropy: float
    top: TopLogprobs | None = None


class ModelRunner:
    def __init__(
        self, model: Transformer, settings: EngineSettings, max_pages: int | None, max_states: int | None
    ) -> None:
        """The cache is as large as the settings allow, with at most `max_pages` and `max_states`."""
        self._model = model
        self._max_logit_rows = settings.rollout_batch
        max_states = max_states or 2 * settings.rollout_batch  # Each response may have a prompt of its own.
        budget = _cache_bytes(model, settings)
        self._size = CacheSize.within(budget, model.config, CACHE_FORMATS[model.kv_cache], max_pages, max_states)
        self.num_pages = self._size.num_pages
        self.num_states = self._size.num_states

        record = model.kernels.recorder() if settings.cuda_graphs else None
        self.replays = record is not None
        self.most_steps = most_steps(record)
        spare_pages = 1 if self.replays else 0
        self._caches = model.new_caches(self.num_pages + spare_pages, self._size.num_slots)
        self._table_width = 1
        self._decoder: ReplayedDecoder | None = None

    def make_room(self, pages: int) -> None:
        """Get ready for a sequence that may grow to `pages` pages, or refuse it if the cache is too small."""
        self._size.require(pages)
        # A recording's page tables have a fixed width. It doubles, so that steps are seldom recorded again.
        while self._table_width < pages:
            self._table_width *= 2
            self._decoder = None

    @torch.inference_mode()
    def run(self, segments: list[Segment], draws: list[Draw]) -> list[Token]:
        """One forward, and a token for each of `draws`. Neighbours with one distribution are drawn together."""
        device = self._model.kernels.device
        rows = torch.tensor([each.row for each in draws], dtype=torch.int64, device=device)
        hidden = self._model.forward(TokenBatch.of(segments, device), self._caches, rows)
        tokens = []
        # One prompt's row can start any number of responses, and a row of logits is large.
        for start in range(0, len(draws), self._max_logit_rows):
            chunk = slice(start, start + self._max_logit_rows)
            tokens += self._draw(self._model.logits(hidden[chunk]), draws[chunk])
        return tokens

    def replay(self, segments: list[Segment], uniforms: np.ndarray, sampling: Sampling) -> Iterator[list[Token]]:
        """Decode steps, each with a token for every segment. `uniforms` is [segments, steps]."""
        return map(_as_tokens, self._decoder_for(sampling).steps(segments, uniforms))

    def _draw(self, logits: Tensor, draws: list[Draw]) -> list[Token]:
        tokens: list[Token] = []
        for _, members in groupby(draws, key=lambda each: each.sampling.distribution):
            group = list(members)
            group_logits = logits[len(tokens) : len(tokens) + len(group)]
            uniforms = torch.tensor([each.uniform for each in group], dtype=torch.float64, device=logits.device)
            tokens += _as_tokens(draw(self._model, group_logits, uniforms, group[0].sampling))
        return tokens

    def _decoder_for(self, sampling: Sampling) -> ReplayedDecoder:
        """A recording has its temperature, top-k and top-p built in. Only those of the latest settings are kept."""
        if self._decoder is None or self._decoder.sampling.distribution != sampling.distribution:
            record = self._model.kernels.recorder()
            assert record is not None
            self._decoder = ReplayedDecoder(
                self._model, self._caches, sampling, record, spare_page=self.num_pages, table_width=self._table_width
            )
        return self._decoder


def _cache_bytes(model: Transformer, settings: EngineSettings) -> float:
    if settings.kv_cache_gib is not None:
        return settings.kv_cache_gib * 2**30
    free_bytes = model.kernels.free_memory()
    if free_bytes is None:
        return HOST_CACHE_GIB * 2**30
    return _CACHE_SHARE * free_bytes


def _as_tokens(scores: Drawn) -> list[Token]:
    columns = [scores.tokens.tolist(), scores.logprobs.tolist(), scores.entropy.tolist()]
    if isinstance(scores, RankedScores):
        columns.append(list(map(TopLogprobs, scores.top_tokens.cpu(), scores.top_logprobs.cpu())))
    return list(map(Token, *columns))
