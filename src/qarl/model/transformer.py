"""The decoder. Decode, prefill and training are the same call on different batches."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qarl.kernels.autograd import GradientBuffers, Ops
from qarl.kernels.batch import TokenBatch
from qarl.model.config import EMBEDDING, FINAL_NORM, layer_name
from qarl.model.layers import Layer
from qarl.model.mixers import Cache
from qarl.model.weights import Weights
from qarl.quant.formats import CACHE_FORMATS
from qarl.quant.settings import CacheName


class Transformer:
    def __init__(
        self, weights: Weights, gradients: GradientBuffers | None = None, kv_cache: CacheName = "bf16"
    ) -> None:
        """A cheap view of one version of the weights. With buffers for their gradients, it can be trained."""
        self.weights = weights
        self.gradients = gradients
        self.kv_cache = kv_cache
        self.config = weights.config
        self.kernels = weights.kernels
        self.ops = Ops(weights.kernels, gradients)
        self.layers: list[Layer] = []
        for index, spec in enumerate(self.config.layers):
            self.layers.append(Layer(spec, layer_name(index), weights, self.ops, CACHE_FORMATS[kv_cache]))
        self.norm = weights.norm(FINAL_NORM)
        self.head = weights.linears[self.config.head]

    def forward(self, batch: TokenBatch, caches: list[Cache], rows: Tensor, recompute: bool = False) -> Tensor:
        """The head's inputs at `rows` of the batch. `recompute` keeps only each layer's input for the backward."""
        ops = self.ops
        x = ops.embed(self.weights.embedding, batch.tokens, EMBEDDING)
        x = x * self.config.embedding_multiplier
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.enter(layer.name, x)
            if recompute and torch.is_grad_enabled():
                # Later layers overwrite the cache, so it must not be among the inputs that `checkpoint` saves.
                forward = partial(layer.forward, batch=batch, cache=cache)
                x = checkpoint(forward, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer.forward(x, batch, cache)
        x = ops.enter(FINAL_NORM, ops.select_rows(x, rows))
        return ops.rms_norm(x, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """The head's fp32 outputs, not yet divided by `divisor`."""
        return self.kernels.gemm(hidden, self.head.weight, dtype=torch.float32)

    def divisor(self, temperature: float) -> float:
        """What logits are divided by. Greedy decoding, at temperature 0, reports the log-probs of temperature 1."""
        return (temperature or 1.0) * self.config.logits_divisor

    def logprobs(self, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        return self.ops.logprobs(hidden, self.head, tokens, self.divisor(temperature))

    def new_caches(self, num_pages: int, num_states: int = 0) -> list[Cache]:
        """Each layer's own cache, for sampling: pages of keys and values, or slots for recurrent states."""
        return [layer.new_cache(num_pages, num_states) for layer in self.layers]

    def scratch_caches(self, num_pages: int, num_states: int = 0) -> list[Cache]:
        """Caches for one forward over whole sequences. No layer's is read afterwards, so equal mixers share one."""
        shared = {}
        for layer in self.layers:
            if layer.mixer.spec not in shared:
                shared[layer.mixer.spec] = layer.new_cache(num_pages, num_states)
        return [shared[layer.mixer.spec] for layer in self.layers]
