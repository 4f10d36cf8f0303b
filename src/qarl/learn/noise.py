"""Measuring how far rounding alone moves the log-probs, for `--tbpo-band auto`.

With quantized activations, any change of the weights makes later layers round differently, however small it is.
So two versions of a policy differ by a floor of noise, which says nothing about how far it has really moved.
"""

import math
from dataclasses import replace

import torch

from qarl.learn.examples import Example
from qarl.learn.passes import Passes
from qarl.model.transformer import Transformer

# Large enough to change how activations round, and far too small to change the model otherwise.
_NUDGE = 1 + 2**-10
# The measurement stops adding responses once it has this many tokens.
_ENOUGH_TOKENS = 256


def measure_noise(passes: Passes, examples: list[Example]) -> float:
    """The KL per token between the learner and a copy of it that only rounds differently."""
    sample: list[Example] = []
    num_tokens = 0
    for example in examples:
        if num_tokens < _ENOUGH_TOKENS:
            sample.append(example)
            num_tokens += example.num_trained_tokens
    if not num_tokens:
        return 0.0

    model = passes.state.learner_model()
    config = replace(model.config, embedding_multiplier=model.config.embedding_multiplier * _NUDGE)
    nudged = Transformer(replace(model.weights, config=config), kv_cache=model.kv_cache)
    gaps = torch.cat(passes.score(nudged, sample)) - torch.cat(passes.score(model, sample))
    mask = torch.cat([example.mask for example in sample])
    # For small gaps, the KL is half their mean square.
    noise_kl = gaps[mask].double().square().mean().item() / 2
    return noise_kl if math.isfinite(noise_kl) else 0.0
