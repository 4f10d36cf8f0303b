"""What a backend provides.

Every method of the forward gives a row the same bits whatever else is in the batch. docs/exactness.md has the contract.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.delta import DeltaKernels
from qarl.kernels.gradients import Gradients
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.settings import BackwardName
from qarl.quant.formats import QuantizedWeight, Scheme


@dataclass(frozen=True)
class PackedWeight:
    """A weight in the layout of the backend that packed it."""

    codes: Tensor
    scales: Tensor | None
    scheme: Scheme
    shape: tuple[int, ...]
    """[N, K], or [experts, N, K]."""


class Scores(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


class LoraBuffers(NamedTuple):
    """The factors of a matrix that is trained as `frozen + b @ a`, and the fp32 buffers of their gradients."""

    a: Tensor
    b: Tensor
    a_grad: Tensor
    b_grad: Tensor


WeightBuffer = Tensor | LoraBuffers
"""Where a weight's gradient is added: an fp32 tensor of its own shape, or its LoRA factors' buffers."""
WeightBuffers = Sequence[tuple[slice, WeightBuffer]]
"""For each trained matrix of a GEMM: which outputs are its own, and its buffer."""


class GemmBackward(Protocol):
    """The two products in the backward of `gemm`, for one weight. It may be used for several chunks of rows.

    The backward is straight-through: rounding passes a gradient unchanged, and each side meets the other's rounded
    values. `grad` is the gradient of `x @ weight.T`, from `Gradients.for_products`. The products need be only close.
    """

    def input_gradient(self, grad: Tensor, offsets: Tensor | None) -> Tensor:
        """`grad @ weight`."""

    def add_weight_gradient(self, grad: Tensor, x: Tensor, offsets: Tensor | None, buffers: WeightBuffers) -> None:
        """Add `grad[:, outputs].T @ x` to each trained matrix's buffer. `x` is bf16, and not yet quantized."""


class HeadBackward(Protocol):
    """From the gradient of one batch's log-probs to those of the LM head's weight and input, chunk by chunk."""

    rows_per_chunk: int
    """How many rows' logits are made at once, in the forward too."""

    def keep(self, chunk: int, logits: Tensor, scores: Scores) -> None:
        """The forward offers each chunk's fp32 logits in turn, and does not read them again."""

    def backward(self, chunk: int, grad: Tensor, hidden: Tensor, tokens: Tensor, buffers: WeightBuffers) -> Tensor:
        """Add to the weight's gradient, and give that of `hidden`. The arguments hold this chunk's rows alone."""

    def finish(self) -> None:
        """Free what the chunks shared. Autograd holds on to this object through the layers' backward."""


Step = Callable[[], Scores]
Recorder = Callable[[Step], Step]
"""Records a step's launches, and gives a function that replays them on the same buffers.

The step may not wait for the device, and may be run more than once. Its result lasts until the next replay of any step.
"""


class Kernels(Protocol):
    name: str
    instruction_set: str
    device: torch.device
    backward: BackwardName
    """The setting that the backend was made with."""

    @property
    def gradients(self) -> Gradients:
        """The backward of every kernel but `gemm`."""

    @property
    def delta(self) -> DeltaKernels:
        """The gated DeltaNet, forward and backward."""

    def free_memory(self) -> int | None:
        """The bytes left in the device's own memory. None if it uses the host's."""

    def recorder(self) -> Recorder | None:
        """A new recorder, or None if launches cost too little to be worth recording."""

    def quantize(self, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
        """`quant.quantize`, in every bit."""

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """`quant.dequantize`, in every bit, to fp32 or bf16."""

    def pack(self, weight: QuantizedWeight) -> PackedWeight: ...

    def unpack(self, weight: PackedWeight) -> QuantizedWeight: ...

    def count_flips(self, old: PackedWeight, new: PackedWeight) -> int:
        """How many codes differ between two versions of one weight."""

    def gemm(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        multiplier: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """`y = x @ weight.T + bias`, or `residual + y * multiplier`. The bf16 `x` is quantized per row first.

        With experts, rows `offsets[e]` to `offsets[e + 1]` (int32) meet expert `e`. Bias and residual are fp32.
        """

    def gemm_backward(self, weight: PackedWeight) -> GemmBackward:
        """Prepare a weight for the backward. Whether it is dequantized for that is the backend's own business."""

    def head_backward(self, weight: PackedWeight, temperature: float) -> HeadBackward:
        """It is made before every forward of the head, also with gradients off, so making it must cost little."""

    def new_cache(self, pages: int, heads: AttentionHeads) -> Tensor:
        """One layer's keys and values, unwritten. Its layout is the backend's own, also for `heads.cache_format`."""

    def attention(self, qkv: Tensor, rope: Tensor, batch: TokenBatch, cache: Tensor, heads: AttentionHeads) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and attend to each token's window.

        `qkv` and the result are bf16. `rope` is fp32 [positions, heads.rotated_size]: cosines, then sines.
        Every key and value is read back from the cache, so a token sees its own rounded too.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """From fp32 rows and an fp32 weight to bf16."""

    def swiglu(self, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        """`activation(gate) * up`, where they are the halves of each bf16 row."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)`, all in bf16. `gate` has the shape of `x`, or one value for each row."""

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Each fp32 row's best experts (int64, best first, lowest index on a tie) and their fp32 softmax weights."""

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor, multiplier: float) -> Tensor:
        """`residual + multiplier * sum(weights[:, slot] * outputs[places[:, slot]])`, slot by slot in fp32."""

    def score(self, logits: Tensor, temperature: float, tokens: Tensor) -> Scores:
        """The log-prob of one token in each row of fp32 logits, and the row's entropy."""

    def sample(self, logits: Tensor, temperature: float, uniforms: Tensor) -> Scores:
        """Draw the token at which each row's cumulative probability passes its fp64 uniform, and score it."""
