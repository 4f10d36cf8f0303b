"""What the kernels of a gated DeltaNet layer take and give.

Each value head has a state `S` of [key_dim, value_dim] in place of a KV cache. For each token:

    q, k, v = silu(causal_convolution(qkv))    and then q and k get length 1, and q is divided by sqrt(key_dim)
    beta    = sigmoid(b)
    decay   = exp(-exp(a_log) * softplus(a + dt_bias))
    update  = beta * (v - decay * k @ S)
    S       = decay * S + outer(k, update)
    result  = rms_norm(q @ S) * silu(z)

Every backend takes these steps token by token in fp32, also in prefill and training. The usual chunked form would give
other bits than decoding does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qarl.kernels.batch import TokenBatch

L2_EPS = 1e-6
"""Added to the sum of squares of a query or a key."""
CHECKPOINT_TOKENS = 64
"""The backward keeps one state for this many tokens."""


@dataclass(frozen=True)
class DeltaHeads:
    num_key_heads: int
    num_value_heads: int
    """A multiple of `num_key_heads`. Neighbouring value heads share a query and a key."""
    key_dim: int
    value_dim: int
    conv_size: int
    """How many tokens the convolution sees, with the token itself."""

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def state_bytes(self) -> int:
        """The size of one slot of `States`, unless a backend pads it."""
        return 4 * self.key_dim * self.value_size + 2 * (self.conv_size - 1) * self.qkv_size


@dataclass(frozen=True)
class DeltaWeights:
    """The layer's weights besides its projections, in fp32."""

    name: str
    taps: Tensor
    """[conv_size, qkv_size]. The last row meets the token itself."""
    a_log: Tensor
    """[value heads]."""
    dt_bias: Tensor
    """[value heads]."""
    norm_weight: Tensor
    """[value_dim]."""
    eps: float


@dataclass(frozen=True)
class States:
    """One layer's pool. A slot holds all that the layer remembers of one sequence. Slot 0 is never touched."""

    recurrent: Tensor
    """fp32 [slots, value heads, ...], in the backend's own layout."""
    tails: Tensor
    """bf16 [slots, conv_size - 1, qkv_size]: the convolution's latest inputs."""

    @staticmethod
    def new(num_slots: int, heads: DeltaHeads, head_shape: tuple[int, ...], device: torch.device) -> "States":
        recurrent = torch.empty(num_slots, heads.num_value_heads, *head_shape, dtype=torch.float32, device=device)
        tails = torch.empty(num_slots, heads.conv_size - 1, heads.qkv_size, dtype=torch.bfloat16, device=device)
        return States(recurrent, tails)

    @property
    def nbytes(self) -> int:
        return self.recurrent.nbytes + self.tails.nbytes


class Trace(NamedTuple):
    """What a fast backend's forward writes on its way, in fp32. The last three are made only for the backward."""

    mixed: Tensor
    """[tokens, qkv_size]: q, k and v as the recurrence takes them."""
    factors: Tensor
    """[tokens, 2 * value heads]: beta and then the decay."""
    outputs: Tensor
    """[tokens, value_size]: `q @ S`."""
    convolved: Tensor | None = None
    """[tokens, qkv_size], before the SiLU."""
    updates: Tensor | None = None
    """[tokens, value_size]."""
    checkpoints: Tensor | None = None
    """The state after every `CHECKPOINT_TOKENS`th row of the batch, whichever segment that is in."""

    @staticmethod
    def new(
        tokens: int, states: States, heads: DeltaHeads, for_backward: bool, empty: Callable[..., Tensor]
    ) -> "Trace":
        widths = [heads.qkv_size, 2 * heads.num_value_heads, heads.value_size]
        shapes: list[tuple[int, ...]] = [(tokens, width) for width in widths]
        if for_backward:
            shapes += [(tokens, heads.qkv_size), (tokens, heads.value_size)]
            shapes += [(tokens // CHECKPOINT_TOKENS, *states.recurrent.shape[1:])]
        return Trace(*(empty(*shape) for shape in shapes))


class DeltaGradients(NamedTuple):
    qkvz: Tensor
    gates: Tensor
    taps: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor


class DeltaKernels(Protocol):
    def new_states(self, num_slots: int, heads: DeltaHeads) -> States:
        """Unwritten."""

    def forward(
        self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, batch: TokenBatch, states: States, heads: DeltaHeads
    ) -> Tensor:
        """bf16 [tokens, value_size], from bf16 [tokens, qkv_size + value_size] and fp32 [tokens, 2 * value heads].

        `gates` holds `b` and then `a`. Each segment reads and writes the slots that `batch.spans` names.
        """

    def backward(
        self,
        grad: Tensor,
        qkvz: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: TokenBatch,
        states: States,
        heads: DeltaHeads,
    ) -> DeltaGradients:
        """For a batch of `groups`, in which each prompt has a slot of its own. It may run the forward in `states`."""
