"""The gated DeltaNet in plain torch: the specification. Its backward is autograd's."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qarl.kernels.arithmetic import exp, log, sqrt, tree_sum
from qarl.kernels.batch import Span, TokenBatch
from qarl.kernels.delta import CHECKPOINT_TOKENS, L2_EPS, DeltaGradients, DeltaHeads, DeltaWeights, States

Slots = Tensor | dict[int, Tensor]
"""A pool's tensor, or a dict in its place, which autograd can see through."""


class ReferenceDelta:
    def new_states(self, num_slots: int, heads: DeltaHeads) -> States:
        return States.new(num_slots, heads, (heads.key_dim, heads.value_dim), torch.device("cpu"))

    def forward(
        self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, batch: TokenBatch, states: States, heads: DeltaHeads
    ) -> Tensor:
        return _layer(qkvz.float(), gates, weights, batch, states.recurrent, states.tails, heads).bfloat16()

    @torch.enable_grad()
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
        inputs = (qkvz.float(), gates, weights.taps, weights.a_log, weights.dt_bias, weights.norm_weight)
        leaves = [each.detach().requires_grad_() for each in inputs]
        qkvz, gates, taps, a_log, dt_bias, norm_weight = leaves
        weights = replace(weights, taps=taps, a_log=a_log, dt_bias=dt_bias, norm_weight=norm_weight)
        result = _layer(qkvz, gates, weights, batch, {}, {}, heads)
        grad_qkvz, *others = torch.autograd.grad(result, leaves, grad.float())
        return DeltaGradients(grad_qkvz.bfloat16(), *others)


def _layer(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    batch: TokenBatch,
    recurrent: Slots,
    tails: Slots,
    heads: DeltaHeads,
) -> Tensor:
    qkv, z = qkvz.split([heads.qkv_size, heads.value_size], dim=1)
    spans = [Span(*row) for row in batch.spans.tolist()]
    spans.sort(key=lambda span: not span.of_prompt)

    mixed = _silu(_convolve(qkv, weights.taps, spans, tails))
    q, k, v = mixed.split([heads.key_size, heads.key_size, heads.value_size], dim=1)
    q = _unit_heads(q, heads) * heads.key_dim**-0.5
    k = _unit_heads(k, heads)
    v = v.unflatten(1, (-1, heads.value_dim))

    b, a = gates.chunk(2, dim=1)
    beta = 1 / (1 + exp(-b))
    decay = exp(-exp(weights.a_log) * _softplus(a + weights.dt_bias))

    outputs = _scan((q, k, v, beta, decay), spans, recurrent, heads)
    rms = sqrt(tree_sum(outputs * outputs, -1) / heads.value_dim + weights.eps)
    normed = outputs / rms[..., None] * weights.norm_weight
    return normed.flatten(1) * _silu(z)


def _convolve(qkv: Tensor, taps: Tensor, spans: list[Span], tails: Slots) -> Tensor:
    convolved = torch.empty_like(qkv)
    for span in spans:
        tail = tails[span.state_from] if span.state_from > 0 else torch.zeros_like(taps[1:])
        inputs = torch.cat([tail.float(), qkv[span.rows]])
        total = torch.zeros_like(qkv[span.rows])
        for index, tap in enumerate(taps):
            total = total + inputs[index : index + span.length] * tap
        convolved[span.rows] = total
        if span.state_to > 0:
            tails[span.state_to] = inputs[span.length :]
    return convolved


def _scan(inputs: tuple[Tensor, ...], spans: list[Span], recurrent: Slots, heads: DeltaHeads) -> Tensor:
    zeros = torch.zeros(heads.num_value_heads, heads.key_dim, heads.value_dim)
    outputs = torch.empty(len(inputs[0]), heads.num_value_heads, heads.value_dim)
    for span in spans:
        state = recurrent[span.state_from] if span.state_from > 0 else zeros
        for start in range(span.rows.start, span.rows.stop, CHECKPOINT_TOKENS):
            rows = slice(start, min(start + CHECKPOINT_TOKENS, span.rows.stop))
            chunk = [each[rows] for each in inputs]
            if torch.is_grad_enabled():
                outputs[rows], state = checkpoint(_steps, state, *chunk, use_reentrant=False)
            else:
                outputs[rows], state = _steps(state, *chunk)
        if span.state_to > 0:
            recurrent[span.state_to] = state
    return outputs


def _steps(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Some tokens' outputs, and the state after them."""
    outputs = []
    for q, k, v, beta, decay in zip(*inputs, strict=True):
        state = state * decay[:, None, None]
        update = (v - tree_sum(k[:, :, None] * state, 1)) * beta[:, None]
        state = state + k[:, :, None] * update[:, None, :]
        outputs.append(tree_sum(q[:, :, None] * state, 1))
    return torch.stack(outputs), state


def _unit_heads(x: Tensor, heads: DeltaHeads) -> Tensor:
    """Queries or keys of length 1, with a copy for each value head."""
    by_head = x.unflatten(1, (-1, heads.key_dim))
    unit = by_head / sqrt(tree_sum(by_head * by_head, -1) + L2_EPS)[..., None]
    return unit.repeat_interleave(heads.num_value_heads // heads.num_key_heads, dim=1)


def _silu(x: Tensor) -> Tensor:
    return x / (1 + exp(-x))


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, log(1 + exp(x).double()))
