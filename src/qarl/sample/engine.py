"""The built-in sampler: the learner's own model and kernels, over a paged cache."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.kernels.batch import TokenBatch
from qarl.kernels.protocol import Scores
from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import Rollout, Segment, pages_for
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.replay import ReplayedDecoder
from qarl.sample.sampling import Sampling, draw
from qarl.sample.scheduler import Scheduler, Stream
from qarl.sample.settings import HOST_CACHE_GIB, EngineSettings

# Of a device's free memory. The rest is for activations, logits and recorded steps.
_CACHE_SHARE = 0.8


@dataclass(eq=False, kw_only=True)
class _Response(Stream):
    random: np.random.Generator
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    finished: bool = False

    def next_to_draw(self) -> list["_Response"]:
        return [self]


@dataclass(eq=False, kw_only=True)
class _Prompt(Stream):
    index: int
    responses: list[_Response] = field(default_factory=list)

    def next_to_draw(self) -> list[_Response]:
        """A prompt's last row gives every one of its responses its first token."""
        return [response for response in self.responses if not response.tokens]


class Engine:
    exact = True

    def __init__(
        self,
        model: Transformer,
        decode: Callable[[list[int]], str],
        ends: frozenset[int],
        settings: EngineSettings,
        special: Mapping[str, int] | None = None,
        detokenizer: Detokenizer | None = None,
    ) -> None:
        """`special` holds the tokens that `decode` leaves out, since a stop string may name one."""
        self.special = special or {}
        self.model, self.decode, self.ends, self.settings = model, decode, ends, settings
        self.detokenizer = detokenizer
        self.preemptions = 0

    @classmethod
    def of(cls, model: Transformer, folder: ModelFolder, settings: EngineSettings) -> Self:
        """With the folder's tokenizer and end tokens."""
        return cls(model, folder.decode, folder.end_tokens, settings, folder.special_tokens, Detokenizer(folder))

    def load(self, version: int) -> None:
        """The engine runs the model itself, so there is nothing to send."""

    def close(self) -> None:
        """It holds nothing between calls."""

    def generate(self, prompts: list[list[int]], sampling: Sampling, version: int = 0) -> list[Rollout]:
        """`sampling.samples` rollouts of each prompt, prompt by prompt."""
        groups = dict(self.stream(prompts, sampling, version))
        return [rollout for index in range(len(prompts)) for rollout in groups[index]]

    def stream(
        self, prompts: list[list[int]], sampling: Sampling, version: int = 0
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Each prompt's index and rollouts, as soon as they are complete. The cache lives only until the last."""
        if not prompts:
            return
        streams: list[Stream] = []
        for index, ids in enumerate(prompts):
            self.model.config.check_tokens(ids, sampling.max_new_tokens)
            prompt = _Prompt(list(ids), unfinished=sampling.samples, index=index)
            prompt.responses += [
                _Response([], prompt, random=sampling.stream(index, n)) for n in range(sampling.samples)
            ]
            streams += [prompt, *prompt.responses]
        pages = self._pages([len(ids) for ids in prompts], sampling)
        record = self.model.kernels.recorder() if self.settings.cuda_graphs else None
        caches = [self.model.new_cache(pages + (record is not None)) for _ in self.model.layers]
        longest = pages_for(max(map(len, prompts))) + pages_for(sampling.max_new_tokens)
        decoder = ReplayedDecoder(self.model, caches, sampling, record, pages, longest) if record else None
        scheduler = Scheduler(streams, pages, self.settings.rollout_batch, self.settings.prefill_tokens)
        while work := scheduler.step():
            extended = self._step(work, caches, decoder, sampling, scheduler)
            for group in dict.fromkeys(response.prompt for response in extended):
                if isinstance(group, _Prompt) and group.done:
                    shown = self.detokenizer.prompt_text(group.tokens) if self.detokenizer else ""
                    yield (
                        group.index,
                        [self._rollout(group, each, sampling, version, shown) for each in group.responses],
                    )
        self.preemptions += scheduler.preemptions

    @torch.inference_mode()
    def _step(
        self,
        work: list[tuple[Stream, Segment]],
        caches: list[Tensor],
        decoder: ReplayedDecoder | None,
        sampling: Sampling,
        scheduler: Scheduler,
    ) -> list[_Response]:
        """One forward, and one more token for each response that it brings up to date."""
        due: list[_Response] = []
        rows, end = [], 0
        for stream, segment in work:
            end += len(segment.tokens)
            if stream.cached == len(stream.tokens):
                ready = cast(_Prompt | _Response, stream).next_to_draw()
                due += ready
                rows += [end - 1] * len(ready)
        segments, uniforms = [segment for _, segment in work], [response.random.random() for response in due]
        if decoder and end == len(segments) and rows == list(range(end)):
            self._extend(due, decoder.step(segments, uniforms), sampling, scheduler)
            return due
        device, most = self.model.kernels.device, self.settings.rollout_batch
        batch, numbers = TokenBatch.of(segments, device), torch.tensor(uniforms, dtype=torch.float64, device=device)
        hidden = self.model.forward(batch, caches, torch.tensor(rows, dtype=torch.int64, device=device))
        for start in range(0, len(due), most):
            part = slice(start, start + most)
            scores = draw(self.model, self.model.logits(hidden[part]), numbers[part], sampling)
            self._extend(due[part], scores, sampling, scheduler)
        return due

    def _extend(self, responses: list[_Response], scores: Scores, sampling: Sampling, scheduler: Scheduler) -> None:
        for response, token, logprob, entropy in zip(responses, *(part.tolist() for part in scores), strict=True):
            response.tokens.append(token)
            response.logprobs.append(logprob)
            response.entropy += entropy
            response.finished = self._has_ended(response.tokens, sampling)
            if response.finished or len(response.tokens) == sampling.max_new_tokens:
                scheduler.finish(response)

    def _has_ended(self, tokens: list[int], sampling: Sampling) -> bool:
        if tokens[-1] in self.ends and not sampling.ignore_eos:
            return True
        if any(self.special.get(stop) == tokens[-1] for stop in sampling.stop):
            return True
        # A token holds at least one byte. One more is decoded, since tokenizers drop a space at the start.
        return any(stop in self.decode(tokens[-len(stop.encode()) - 1 :]) for stop in sampling.stop)

    def _rollout(
        self, prompt: _Prompt, response: _Response, sampling: Sampling, version: int, prompt_text: str
    ) -> Rollout:
        tokens = response.tokens
        text = sampling.text_of(tokens, self.decode, self.ends)
        logprobs = torch.tensor(response.logprobs, dtype=torch.float32)
        return Rollout(
            prompt.tokens,
            tokens,
            logprobs,
            text,
            response.finished,
            version,
            response.entropy / len(tokens),
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
            prompt_text=prompt_text,
            raw_text=self.detokenizer.raw_text(tokens, sampling) if self.detokenizer else text,
        )

    def _pages(self, prompt_lengths: list[int], sampling: Sampling) -> int:
        """As many as the call can use, within the budget."""
        page_bytes = self.model.new_cache(1).nbytes * len(self.model.layers)
        budget = int(self._cache_bytes() / page_bytes)
        prompt, response = pages_for(max(prompt_lengths)), pages_for(sampling.max_new_tokens)
        if budget < prompt + response:
            need = (prompt + response) * page_bytes / 2**30
            raise QarlError(
                f"one response needs {need:.3g} GiB of cache. Raise --kv-cache-gib or lower --max-new-tokens."
            )
        responses = min(len(prompt_lengths) * sampling.samples, self.settings.rollout_batch)
        return min(budget, min(len(prompt_lengths), responses + 1) * prompt + responses * (response + 1))

    def _cache_bytes(self) -> float:
        if self.settings.kv_cache_gib is not None:
            return self.settings.kv_cache_gib * 2**30
        free = self.model.kernels.free_memory()
        return HOST_CACHE_GIB * 2**30 if free is None else _CACHE_SHARE * free
