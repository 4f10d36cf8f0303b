"""How tokens are drawn."""

from typing import NamedTuple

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
    top_logprobs: int = Field(0, ge=0)
    """How many of the likeliest tokens to report at each position."""

    @property
    def distribution(self) -> tuple[float, int, float, int]:
        """The settings that `draw` reads. Responses that agree on them can be drawn in one call."""
        return self.temperature, self.top_k, self.top_p, self.top_logprobs

    def rng(self, prompt_index: int, sample_index: int) -> np.random.Generator:
        """One response's random numbers. Its nth token takes the nth, so scheduling cannot change the text."""
        key = (self.step, self.first_prompt + prompt_index, sample_index)
        seed = np.random.SeedSequence(self.seed, spawn_key=key)
        return np.random.Generator(np.random.PCG64(seed))


class RankedScores(NamedTuple):
    """`Scores`, and each row's likeliest tokens with their log-probs: [rows, k]."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


Drawn = Scores | RankedScores


def draw(model: Transformer, logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Drawn:
    """One token for each row. Log-probs are always over the whole vocabulary, as the learner's are."""
    scores = _choose(model, logits, uniforms, sampling)
    if not sampling.top_logprobs:
        return scores
    divisor = model.divisor(sampling.temperature)
    top_logits, top_tokens = logits.topk(min(sampling.top_logprobs, logits.shape[1]))
    # The kernel normalizes the likeliest token, and the others lie below it by their logits.
    best = model.kernels.score(logits, divisor, top_tokens[:, 0].contiguous())
    top_logprobs = (top_logits - top_logits[:, :1]) / divisor + best.logprobs[:, None]
    return RankedScores(*scores, top_tokens, top_logprobs)


def _choose(model: Transformer, logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Scores:
    kernels = model.kernels
    divisor = model.divisor(sampling.temperature)
    if sampling.temperature == 0:
        return kernels.score(logits, divisor, logits.argmax(1))
    if sampling.top_k <= 0 and sampling.top_p == 1:
        return kernels.sample(logits, divisor, uniforms)
    truncated = _truncate(logits, divisor, sampling.top_k, sampling.top_p)
    tokens = kernels.sample(truncated, divisor, uniforms).tokens
    return kernels.score(logits, divisor, tokens)


def _truncate(logits: Tensor, divisor: float, top_k: int, top_p: float) -> Tensor:
    """Set the logits outside top-k and top-p to -inf. Tokens tied with the last one kept are kept too."""
    vocab_size = logits.shape[1]
    ranked = logits.topk(top_k if 0 < top_k < vocab_size else vocab_size).values
    probabilities = (ranked.double() / divisor).softmax(1)
    mass_before = probabilities.cumsum(1) - probabilities
    inside = mass_before < top_p
    lowest_kept = ranked.masked_fill(~inside, torch.inf).amin(1, keepdim=True)
    return logits.masked_fill(logits < lowest_kept, -torch.inf)
