"""The backward of every kernel but the GEMM, in torch's own operators. Nothing here needs to be exact."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.kernels.activations import ActivationName
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cache import INT8_CACHE
from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import INT8, dequantize, quantize

# How many queries' attention is differentiated at once. It keeps memory linear in the sequence length.
_QUERY_CHUNK = 256
_ACTIVATIONS: dict[ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Gradients:
    """Each method maps the gradient of a kernel's result, and the kernel's inputs, to the inputs' gradients."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        """What matrices are multiplied in: bf16 where the hardware has it, else fp32."""
        self.saves_memory = False
        """Whether to give a little time and precision for keeping fewer activations. `Ops` says how."""

    def for_products(self, grad: Tensor) -> Tensor:
        """A gradient in the type that the backend's `GemmBackward` takes."""
        return grad.to(self.dtype)

    def add_rows(self, total: Tensor, rows: Tensor, grad: Tensor) -> None:
        """The backward of `table[rows]`: add each row of `grad` to its row of `total`."""
        total.index_add_(0, rows, grad)

    def rms_norm(self, grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        def forward(x: Tensor, weight: Tensor) -> Tensor:
            return F.rms_norm(x, weight.shape, weight, eps)

        return _differentiate(forward, grad, x, weight)

    def swiglu(self, grad: Tensor, gate_up: Tensor, activation: ActivationName = "silu") -> Tensor:
        size = grad.shape[-1]

        def forward(gate_up: Tensor) -> Tensor:
            return _ACTIVATIONS[activation](gate_up[:, :size]) * gate_up[:, size:]

        return _differentiate(forward, grad, gate_up)[0]

    def sigmoid_gate(self, grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
        def forward(x: Tensor, gate: Tensor) -> Tensor:
            return x * gate.float().sigmoid()

        return _differentiate(forward, grad, x, gate)

    def route(self, grad: Tensor, logits: Tensor, experts: Tensor, renormalize: bool) -> Tensor:
        def forward(logits: Tensor) -> Tensor:
            if renormalize:
                return logits.gather(1, experts).softmax(1)
            return logits.softmax(1).gather(1, experts)

        return _differentiate(forward, grad, logits)[0]

    def dispatch(self, grad: Tensor, places: Tensor) -> Tensor:
        """Add up the gradients of each token's copies."""
        return grad[places].sum(1, dtype=torch.float32)

    def combine(self, grad: Tensor, outputs: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        grad_outputs = torch.empty_like(outputs)
        grad_weights = torch.empty_like(weights)
        for slot, rows in enumerate(places.unbind(1)):
            grad_outputs[rows] = (grad * weights[:, slot, None]).to(outputs.dtype)
            grad_weights[:, slot] = (grad * outputs[rows]).sum(1)
        return grad_outputs, grad_weights

    def score(self, grad: Tensor, logits: Tensor, temperature: float, tokens: Tensor) -> Tensor:
        """`grad * (one_hot(tokens) - softmax) / temperature`. To save memory, it overwrites `logits`."""
        scaled_grad = (grad / temperature)[:, None]
        probabilities = torch.softmax(logits.div_(temperature), 1, out=logits)
        return probabilities.mul_(-scaled_grad).scatter_add_(1, tokens[:, None], scaled_grad)

    def attention(
        self, grad: Tensor, qkv: Tensor, attended: Tensor, rope: Tensor, batch: TokenBatch, heads: AttentionHeads
    ) -> Tensor:
        """`attended` is the forward's result, which saves some backends a pass."""
        num_heads = heads.num_heads
        positions = batch.layout[:, 0]
        angles = rope[positions][:, None]

        # Rotate queries and keys as the forward did, and lay all out as torch wants: [1, heads, tokens, head_dim].
        by_head = qkv.unflatten(1, (-1, heads.head_dim))
        num_rotated = num_heads + heads.num_kv_heads
        rotated = _rotate(by_head[:, :num_rotated], angles, 1).bfloat16()
        inputs = torch.cat([rotated, by_head[:, num_rotated:]], dim=1)
        if heads.cache_format is INT8:
            # Straight-through: the gradient is taken at the rounded keys and values, and passes the rounding unchanged.
            cached = dequantize(quantize(inputs[:, num_heads:], INT8_CACHE), self.dtype)
            inputs = torch.cat([inputs[:, :num_heads], cached], dim=1)
        inputs = inputs.to(self.dtype).transpose(0, 1)[None]
        grad = grad.to(self.dtype).unflatten(1, (-1, heads.head_dim)).transpose(0, 1)[None]

        total = torch.zeros_like(inputs, dtype=torch.float32)
        for queries, keys, mask in _query_chunks(batch, heads.most_keys):
            q = inputs[:, :num_heads, queries]
            kv = inputs[:, num_heads:, keys]
            grad_q, grad_kv = _differentiate(partial(_attend, heads, mask), grad[:, :, queries], q, kv)
            total[:, :num_heads, queries] = grad_q
            total[:, num_heads:].index_add_(2, keys, grad_kv.float())

        # The backward of RoPE is its transpose. With a scaled table, that is not its inverse.
        total = total[0].transpose(0, 1)
        unrotated = _rotate(total[:, :num_rotated], angles, -1)
        return torch.cat([unrotated, total[:, num_rotated:]], dim=1).flatten(1)


def _differentiate(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = forward(*leaves)
        return torch.autograd.grad(result, leaves, grad.to(result.dtype))


def _attend(heads: AttentionHeads, mask: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    k, v = kv.repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=1).chunk(2, dim=1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=heads.scale)


def _rotate(x: Tensor, angles: Tensor, direction: int) -> Tensor:
    half = angles.shape[-1] // 2
    first, second, unturned = x.tensor_split([half, 2 * half], dim=-1)
    cos, sin = angles.tensor_split(2, dim=-1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unturned], dim=-1)


def _query_chunks(batch: TokenBatch, most_keys: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of queries, the indices of the keys that any of them sees, and the mask of which sees which."""
    indices = torch.arange(len(batch.tokens), device=batch.tokens.device)
    positions, _, segments = batch.layout.unbind(1)
    group_end = 0
    for lengths in batch.groups:
        group_start = group_end
        prompt_end = group_start + lengths[0]
        segment_starts = []
        for length in lengths:
            segment_starts.append(group_end)
            group_end += length

        for start in range(group_start, group_end, _QUERY_CHUNK):
            queries = slice(start, min(start + _QUERY_CHUNK, group_end))
            # Responses that end before this chunk are seen by none of its queries.
            segment_start = max(each for each in segment_starts if each <= start)
            # No window reaches further back than that of the chunk's first query, or of a response's first.
            first_prompt_key = max(group_start, min(start, prompt_end) + 1 - most_keys)
            first_own_key = max(segment_start, start + 1 - most_keys)
            prompt_keys = indices[first_prompt_key : min(prompt_end, segment_start)]
            keys = torch.cat([prompt_keys, indices[first_own_key : queries.stop]])
            same_sequence = (keys < prompt_end) | (segments[keys] == segments[queries, None])
            distances = positions[queries, None] - positions[keys]
            yield queries, keys, same_sequence & (distances >= 0) & (distances < most_keys)
