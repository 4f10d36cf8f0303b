"""The stand-in for a bf16 stack: decode steps as CUDA graphs, and a plain autograd update of fp32 masters.

Where it is simpler than a real stack, that saves it time. It has no scheduler, never waits for the host, computes no
old log-probs, and records its graphs off the clock.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.card import device
from benchmarks.card.cases import Result
from benchmarks.card.peer_model import PeerModel, attend_causally, fused_weights
from benchmarks.card.shapes import RandomFolder, Sizes
from qarl.model.config import EMBEDDING

# A graph attends to a fixed number of slots, so a growing response takes a new graph after this many tokens.
_TOKENS_PER_GRAPH = 64


class StandIn:
    name = "peer"

    def decoder(self, folder: RandomFolder, sizes: Sizes) -> "Decoder":
        return Decoder(PeerModel(folder.config, fused_weights(folder)), sizes)

    def trainer(self, folder: RandomFolder, sizes: Sizes) -> "Trainer":
        return Trainer(folder, sizes)


class Sequences:
    """A batch that decodes in step, with its cache."""

    def __init__(self, model: PeerModel, batch: int, length: int) -> None:
        self.model = model
        embedding, heads = model.weights[EMBEDDING], model.config.layers[0].mixer.heads
        shape = (len(model.config.layers), 2, batch, heads.num_kv_heads, length, heads.head_dim)
        self.cache = embedding.new_zeros(shape)
        self.tokens = embedding.new_zeros(batch, length + 1, dtype=torch.int64)
        self.logprobs = embedding.new_zeros(batch, length + 1, dtype=torch.float32)
        self.position = embedding.new_zeros(1, dtype=torch.int64)
        """Of the token that the next step reads."""

    def prefill(self, prompts: Tensor) -> None:
        """Each prompt is computed once, for all the sequences of its group. Then one token is drawn."""
        group_size, length = len(self.tokens) // len(prompts), prompts.shape[1]

        def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self.cache[index, :, :, :, :length] = torch.stack([keys, values]).repeat_interleave(group_size, dim=1)
            return attend_causally(index, queries, keys, values)

        hidden = self.model.forward(prompts, torch.arange(length, device=prompts.device), attend)
        self.tokens[:, :length] = prompts.repeat_interleave(group_size, dim=0)
        self.position.fill_(length - 1)
        self._draw(hidden[:, -1].repeat_interleave(group_size, dim=0))

    def step(self, window: int) -> None:
        """Draw one token, attending to the first `window` slots.

        A mask would rule out SDPA's fastest kernel. So the step is the model's own only when the window ends at this
        token. Any other window changes the samples, and not the kind of work.
        """

        def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cached_keys, cached_values = self.cache[index]
            cached_keys.index_copy_(2, self.position, keys)
            cached_values.index_copy_(2, self.position, values)
            # FlashAttention splits a long context across the card, as serving engines do.
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return F.scaled_dot_product_attention(
                    queries, cached_keys[:, :, :window], cached_values[:, :, :window], enable_gqa=True
                )

        hidden = self.model.forward(self.tokens.index_select(1, self.position), self.position, attend)
        self._draw(hidden[:, 0])

    def _draw(self, hidden: Tensor) -> None:
        logprobs = self.model.log_softmax(hidden)
        # The Gumbel trick, which needs nothing from the host.
        tokens = (logprobs.exp() / torch.empty_like(logprobs).exponential_()).argmax(1, keepdim=True)
        self.position += 1
        self.tokens.index_copy_(1, self.position, tokens)
        self.logprobs.index_copy_(1, self.position, logprobs.gather(1, tokens))


@dataclass
class Decoder:
    model: PeerModel
    sizes: Sizes

    @torch.no_grad()
    def seconds(self, batch: int, context: int) -> float:
        """The time of `timed_steps` decode steps that attend to `context` random keys and values."""
        sequences = Sequences(self.model, batch, context)
        sequences.cache.normal_()
        sequences.tokens.random_(self.model.config.vocab_size)
        replay = device.new_recorder()(partial(sequences.step, context))
        sequences.position.fill_(context - self.sizes.warm_up_steps - self.sizes.timed_steps)
        for _ in range(self.sizes.warm_up_steps):
            replay()

        start = device.now()
        for _ in range(self.sizes.timed_steps):
            replay()
        return device.now() - start


class Trainer:
    def __init__(self, folder: RandomFolder, sizes: Sizes) -> None:
        self.sizes = sizes
        self.config = folder.config
        self.masters = {name: weight.float().requires_grad_() for name, weight in fused_weights(folder).items()}
        self.optimizer = torch.optim.AdamW(self.masters.values(), lr=1e-6, weight_decay=0, fused=True)

    def step(self, prompts: list[list[int]], new_tokens: int, advantages: Tensor) -> Result:
        tokens, logprobs, rollout_seconds = self._sample(torch.tensor(prompts, device=self.sizes.device), new_tokens)
        advantages = advantages.to(tokens.device)[:, None]
        rows_at_once = self.sizes.forward_tokens // tokens.shape[1]
        # cuDNN plans each new shape once, which a long run would not notice.
        self._loss(tokens[:rows_at_once], logprobs[:rows_at_once], advantages[:rows_at_once]).backward()
        self.optimizer.zero_grad()

        start = device.now()
        for first in range(0, len(tokens), rows_at_once):
            rows = slice(first, first + rows_at_once)
            loss = self._loss(tokens[rows], logprobs[rows], advantages[rows])
            (loss / logprobs.numel()).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_seconds = device.now() - start
        assert 0 < norm < torch.inf, f"the gradient's norm is {norm}"
        return {"rollout_seconds": rollout_seconds, "update_seconds": update_seconds}

    def _bf16_model(self) -> PeerModel:
        """As in FSDP's mixed precision, the masters are cast for each forward and get fp32 gradients."""
        return PeerModel(self.config, {name: master.bfloat16() for name, master in self.masters.items()})

    @torch.no_grad()
    def _sample(self, prompts: Tensor, new_tokens: int) -> tuple[Tensor, Tensor, float]:
        """Whole sequences, the log-probs of their responses, and the time taken."""
        prompt_length = prompts.shape[1]
        length = prompt_length + new_tokens - 1
        sequences = Sequences(self._bf16_model(), len(prompts) * self.sizes.group_size, length)
        record = device.new_recorder()
        replays = []
        for first in range(prompt_length, length, _TOKENS_PER_GRAPH):
            end = min(first + _TOKENS_PER_GRAPH, length)
            # A window that ends halfway reads as many slots, on average, as exact attention would.
            replays += [record(partial(sequences.step, (first + end + 1) // 2))] * (end - first)
        sequences.prefill(prompts)  # Warms up.

        start = device.now()
        sequences.prefill(prompts)
        for replay in replays:
            replay()
        return sequences.tokens, sequences.logprobs[:, prompt_length:], device.now() - start

    def _loss(self, tokens: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
        """PPO's clipped loss, summed over the responses' tokens."""
        model, new_tokens = self._bf16_model(), old_logprobs.shape[1]
        positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        hidden = model.forward(tokens[:, :-1], positions, attend_causally)[:, -new_tokens:]
        logprobs = model.log_softmax(hidden).gather(2, tokens[:, -new_tokens:, None])[:, :, 0]
        ratio = (logprobs - old_logprobs).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()
