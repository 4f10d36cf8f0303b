"""The decoder. Decode, prefill and training are the same call on different batches."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qarl.kernels import autograd as ops
from qarl.kernels.batch import TokenBatch
from qarl.model.config import EMBEDDING, FINAL_NORM
from qarl.model.layers import Attention, Mlp, Moe, Parts
from qarl.model.rope import rope_table
from qarl.model.weights import Weights


class Transformer:
    def __init__(self, weights: Weights, gradients: ops.GradientBuffers | None = None) -> None:
        """A cheap view of one version of the weights. With buffers for their gradients, it can be trained."""
        self.weights, self.gradients = weights, gradients
        self.config = config = weights.config
        self.kernels = weights.kernels
        parts = Parts(weights, gradients)
        rope = rope_table(config, self.kernels.device)
        self.layers: list[tuple[Attention, Mlp]] = []
        for index in range(config.layers):
            name, experts = f"model.layers.{index}", config.experts
            mlp = Moe(parts, name, experts) if experts and index in experts.layers else Mlp(parts, name)
            self.layers.append((Attention(parts, name, rope), mlp))
        self.norm = parts.norm(FINAL_NORM)
        self.head = parts.linear(config.head)

    def forward(self, batch: TokenBatch, caches: list[Tensor], rows: Tensor, recompute: bool = False) -> Tensor:
        """The head's inputs at `rows` of the batch. `recompute` keeps only each layer's input for the backward."""
        x = ops.embed(self.weights.embedding, batch.tokens, EMBEDDING, self.gradients)
        x = x * self.config.embedding_multiplier
        for index, ((attention, mlp), cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = self._enter(f"model.layers.{index}", x)
            # The cache is scratch that later layers write to, so it must not be among `checkpoint`'s saved inputs.
            layer = partial(_layer, attention, mlp, batch, cache)
            if recompute and torch.is_grad_enabled():
                x = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x)
        return ops.rms_norm(self.kernels, self._enter(FINAL_NORM, x.index_select(0, rows)), self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Before their division by `divisor`."""
        return self.kernels.gemm(hidden, self.head.weight, dtype=torch.float32)

    def divisor(self, temperature: float) -> float:
        """Greedy decoding, at temperature 0, reports the log-probs of temperature 1."""
        return (temperature or 1.0) * self.config.logits_divisor

    def logprobs(self, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        return ops.logprobs(self.kernels, hidden, self.head, tokens, self.divisor(temperature))

    def new_cache(self, pages: int) -> Tensor:
        return self.kernels.new_cache(pages, self.config.heads)

    def _enter(self, block: str, x: Tensor) -> Tensor:
        sink = self.gradients
        return sink.enter(block, x) if sink is not None and torch.is_grad_enabled() else x


def _layer(attention: Attention, mlp: Mlp, batch: TokenBatch, cache: Tensor, x: Tensor) -> Tensor:
    return mlp(attention(x, batch, cache))
