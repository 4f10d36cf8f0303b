"""Score centering (arXiv 2609.20807), for `--correction score-centering`.

The gradient of `log p(token)` averages to zero over the learner's own tokens, but not over another sampler's. What is
left pulls the learner towards the sampler, whatever the reward. Centering subtracts that average at every position.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qarl.errors import QarlError
from qarl.kernels.lm_head import LOGITS_PER_CHUNK
from qarl.learn.examples import Example
from qarl.model.packing import response_states, response_tokens
from qarl.model.transformer import Transformer

# The probability left outside the likeliest tokens is mostly rounding below this.
_LEAST_TAIL = 1e-6


def require_top(examples: list[Example]) -> None:
    for index, example in enumerate(examples):
        has_top = example.top is not None and len(example.top.token_ids) == len(example.token_ids)
        if not has_top:
            raise QarlError(
                f"rollout {index} lacks the sampler's likeliest tokens, which score centering needs for each of its "
                "own. Sample it with this learner's `policy.generate`."
            )


def expected_score(example: Example, top_logprobs: Tensor) -> Tensor:
    """For each position, a term whose gradient is the mean gradient of `log p(token)` over the sampler's tokens.

    `top_logprobs` are the learner's for `example.top`, `[tokens, k]`. Over all other tokens, the sampler is taken to be
    the learner times a constant.
    """
    assert example.top is not None
    # The loss's ratio already corrects for the updates since sampling, so the sampler is compared with the old learner.
    old_top_logprobs = top_logprobs.detach() if example.old_top_logprobs is None else example.old_top_logprobs
    learner = old_top_logprobs.double().exp()
    sampler = example.top.logprobs.double().exp()
    learner_tail = (1 - learner.sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL)
    sampler_tail = (1 - sampler.sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL)
    weights = sampler - sampler_tail / learner_tail * learner
    return (weights * top_logprobs).sum(-1)


def logprobs_with_top(model: Transformer, examples: list[Example], temperature: float, recompute: bool) -> list[Tensor]:
    """Like `response_logprobs`, but `[tokens, 1 + k]`: after each token's own come those of the sampler's likeliest."""
    hidden = response_states(model, examples, recompute)
    own = model.logprobs(hidden, response_tokens(examples, hidden.device), temperature)
    top_ids = torch.cat([example.top.token_ids for example in examples if example.top]).to(hidden.device)

    # A row of logits is large, so they are made a chunk at a time, and again in the backward.
    chunk_rows = max(1, LOGITS_PER_CHUNK // model.config.vocab_size)
    of_chunk = partial(_top_logprobs, model, temperature)
    chunks = []
    for rows, ids in zip(hidden.split(chunk_rows), top_ids.split(chunk_rows), strict=True):
        chunks.append(checkpoint(of_chunk, rows, ids, use_reentrant=False, preserve_rng_state=False))
    logprobs = torch.cat([own[:, None], torch.cat(chunks)], dim=1).cpu()
    return list(logprobs.split([len(example.token_ids) for example in examples]))


def _top_logprobs(model: Transformer, temperature: float, hidden: Tensor, token_ids: Tensor) -> Tensor:
    logits = model.ops.linear(hidden, model.head, dtype=torch.float32)
    return (logits / model.divisor(temperature)).log_softmax(1).gather(1, token_ids)
