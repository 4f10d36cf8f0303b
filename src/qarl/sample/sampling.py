"""How tokens are drawn."""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from qarl.kernels.protocol import Scores
from qarl.model.transformer import Transformer
from qarl.sample.settings import MOST_SAMPLES, SamplingSettings


class Sampling(SamplingSettings):
    """All that decides the responses of one call."""

    samples: int = Field(1, gt=0, le=MOST_SAMPLES)
    ignore_eos: bool = False
    step: int = 0
    first_prompt: int = 0
    """The number of the call's first prompt within its step, so that a step can be sampled in parts."""

    def stream(self, prompt: int, sample: int) -> np.random.Generator:
        """One response's random numbers. Its nth token takes the nth, so scheduling cannot change the text."""
        key = (self.step, self.first_prompt + prompt, sample)
        return np.random.Generator(np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key)))

    def text_of(self, tokens: list[int], decode: Callable[[list[int]], str], ends: frozenset[int]) -> str:
        """A response's text, without its end token and up to the first stop string in it."""
        text = decode(tokens[:-1] if tokens[-1] in ends and not self.ignore_eos else tokens)
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]


def draw(model: Transformer, logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Scores:
    """Log-probs are always over the whole vocabulary, as the learner's are."""
    kernels, divisor = model.kernels, model.divisor(sampling.temperature)
    if sampling.temperature == 0:
        return kernels.score(logits, divisor, logits.argmax(1))
    if sampling.top_k <= 0 and sampling.top_p == 1:
        return kernels.sample(logits, divisor, uniforms)
    kept = _truncate(logits, divisor, sampling.top_k, sampling.top_p)
    return kernels.score(logits, divisor, kernels.sample(kept, divisor, uniforms).tokens)


def _truncate(logits: Tensor, divisor: float, top_k: int, top_p: float) -> Tensor:
    """Tokens tied with the last one kept are kept too."""
    ranked = logits.topk(top_k if 0 < top_k < logits.shape[1] else logits.shape[1]).values
    probabilities = (ranked.double() / divisor).softmax(1)
    inside = probabilities.cumsum(1) - probabilities < top_p
    lowest = ranked.masked_fill(~inside, torch.inf).amin(1, keepdim=True)
    return logits.masked_fill(logits < lowest, -torch.inf)
