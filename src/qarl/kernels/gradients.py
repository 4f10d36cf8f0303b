"""The backward's arithmetic, in torch's own operators. Nothing here needs to be exact."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.kernels.batch import TokenBatch
from qarl.records import Heads

# Queries whose attention is differentiated at once. It keeps memory linear in the sequence length.
_QUERY_CHUNK = 256


class Gradients:
    """Each method maps the gradient of a kernel's result, and the kernel's inputs, to the inputs' gradients."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        """What matrices are multiplied in: bf16 where the hardware has it, else fp32."""

    def matmul(self, grad: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        """`grad @ weight`, expert by expert."""
        if offsets is None:
            return grad @ weight
        result = grad.new_empty(len(grad), weight.shape[-1])
        for expert, rows in _expert_rows(offsets):
            torch.mm(grad[rows], weight[expert], out=result[rows])
        return result

    def add_product(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor | None) -> None:
        """`total += grad.T @ x`, expert by expert, into fp32."""
        if offsets is not None:
            for expert, rows in _expert_rows(offsets):
                self.add_product(total[expert], grad[rows], x[rows], None)
        elif grad.dtype == total.dtype:
            total.addmm_(grad.T, x)
        else:
            total.add_(grad.T @ x)

    def rms_norm(self, grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        return _differentiate(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps), grad, x, weight)

    def swiglu(self, grad: Tensor, gate_up: Tensor) -> Tensor:
        width = grad.shape[-1]
        return _differentiate(lambda both: F.silu(both[:, :width]) * both[:, width:], grad, gate_up)[0]

    def route(self, grad: Tensor, logits: Tensor, experts: Tensor, renormalize: bool) -> Tensor:
        def weights(logits: Tensor) -> Tensor:
            return logits.gather(1, experts).softmax(1) if renormalize else logits.softmax(1).gather(1, experts)

        return _differentiate(weights, grad, logits)[0]

    def combine(self, grad: Tensor, outputs: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        to_outputs, to_weights = torch.empty_like(outputs), torch.empty_like(weights)
        for slot, rows in enumerate(places.unbind(1)):
            to_outputs[rows] = (grad * weights[:, slot, None]).to(outputs.dtype)
            to_weights[:, slot] = (grad * outputs[rows]).sum(1)
        return to_outputs, to_weights

    def score(self, grad: Tensor, logits: Tensor, temperature: float, tokens: Tensor) -> Tensor:
        """It may overwrite `logits`."""
        scaled = (grad / temperature)[:, None]
        result = torch.softmax(logits.div_(temperature), 1, out=logits).mul_(-scaled)
        return result.scatter_add_(1, tokens[:, None], scaled)

    def attention(self, grad: Tensor, qkv: Tensor, rope: Tensor, batch: TokenBatch, heads: Heads) -> Tensor:
        angles = rope[batch.layout[:, 0]][:, None]
        by_head = qkv.unflatten(1, (-1, heads.size))
        rotated = heads.queries + heads.keys
        inputs = torch.cat([_rotate(by_head[:, :rotated], angles, 1).bfloat16(), by_head[:, rotated:]], dim=1)
        inputs = inputs.to(self.dtype).transpose(0, 1)[None]
        grad = grad.to(self.dtype).unflatten(1, (-1, heads.size)).transpose(0, 1)[None]
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for queries, keys, visible in _chunks(batch):

            def attend(q: Tensor, kv: Tensor, mask: Tensor = visible) -> Tensor:
                k, v = kv.repeat_interleave(heads.queries // heads.keys, dim=1).chunk(2, dim=1)
                return F.scaled_dot_product_attention(q, k, v, mask, scale=heads.scale)

            q, kv = inputs[:, : heads.queries, queries], inputs[:, heads.queries :, keys]
            total[:, : heads.queries, queries], to_kv = _differentiate(attend, grad[:, :, queries], q, kv)
            total[:, heads.queries :].index_add_(2, keys, to_kv.float())
        total = total[0].transpose(0, 1)
        return torch.cat([_rotate(total[:, :rotated], angles, -1), total[:, rotated:]], dim=1).flatten(1)


def _differentiate(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, grad.to(result.dtype))


def _expert_rows(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)


def _rotate(x: Tensor, angles: Tensor, direction: int) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, dim=-1), angles.chunk(2, dim=-1)
    return torch.cat([a * cos - b * (sin * direction), b * cos + a * (sin * direction)], dim=-1)


def _chunks(batch: TokenBatch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of queries, the tokens that any of them sees, and which sees which."""
    indices, segments = torch.arange(len(batch.tokens), device=batch.tokens.device), batch.layout[:, 2]
    end = 0
    for lengths in batch.groups:
        first, prompt_end, starts = end, end + lengths[0], []
        for length in lengths:
            starts.append(end)
            end += length
        for start in range(first, end, _QUERY_CHUNK):
            queries = slice(start, min(start + _QUERY_CHUNK, end))
            own = max(at for at in starts if at <= start)
            keys = torch.cat([indices[first : min(prompt_end, own)], indices[own : queries.stop]])
            related = (keys < prompt_end) | (segments[keys] == segments[queries, None])
            yield queries, keys, related & (keys <= indices[queries, None])
