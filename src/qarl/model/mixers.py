"""The forward of each mixer: the part of a layer that sees earlier tokens, through a cache that it makes itself."""

from dataclasses import replace

import torch
from torch import Tensor, float32

from qarl.kernels.autograd import Norm, Ops
from qarl.kernels.batch import TokenBatch
from qarl.kernels.delta import DeltaWeights, States
from qarl.model.key_balance import balancing_multipliers, probes
from qarl.model.rope import rope_table
from qarl.model.specs import AttentionSpec, DeltaNetSpec
from qarl.model.weights import Weights
from qarl.quant.formats import INT8, Format

Cache = Tensor | States
"""One layer's pages of keys and values, or its slots of recurrent states."""


def normalize(ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
    """From the residual stream to the bf16 input of a mixer or an MLP."""
    return x.bfloat16() if norm is None else ops.rms_norm(x, norm)


class Attention:
    def __init__(
        self, spec: AttentionSpec, layer: str, weights: Weights, ops: Ops, input_norm: Norm | None, cache_format: Format
    ) -> None:
        self.spec = spec
        self.heads = replace(spec.heads, cache_format=cache_format)
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.rope = rope_table(spec.rope, weights.kernels.device)
        self.qkv = weights.linears[f"{layer}.self_attn.q_proj"]
        self.output = weights.linears[f"{layer}.self_attn.o_proj"]
        if spec.qk_norm:
            self.q_norm = weights.norm(f"{layer}.self_attn.q_norm")
            self.k_norm = weights.norm(f"{layer}.self_attn.k_norm")
        self.balance = self._find_balance(weights.config.hidden_size, input_norm) if cache_format is INT8 else None

    def new_cache(self, num_pages: int) -> Tensor:
        """Pages for this layer's keys and values."""
        return self.ops.kernels.new_cache(num_pages, self.heads)

    def forward(self, x: Tensor, residual: Tensor | None, batch: TokenBatch, cache: Tensor) -> Tensor:
        ops = self.ops
        qkv, gate = self._project(x)
        if self.balance is not None:
            qkv = qkv * self.balance
        attended = ops.attention(qkv, self.rope, batch, cache, self.heads)
        if gate is not None:
            attended = ops.sigmoid_gate(attended, gate)
        return ops.linear(attended, self.output, residual=residual, multiplier=self.multiplier, dtype=float32)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Queries, keys and values before RoPE, and the output's gate if there is one."""
        spec = self.spec
        qkv = self.ops.linear(x, self.qkv)
        if not spec.qk_norm and not spec.output_gate:
            return qkv, None

        q, k, v = qkv.split([outputs.stop - outputs.start for outputs in self.qkv.outputs.values()], dim=1)
        gate = None
        if spec.output_gate:
            q, gate = q.unflatten(1, (-1, 2, spec.heads.head_dim)).unbind(2)
            q, gate = q.flatten(1), gate.contiguous().flatten(1)
        if spec.qk_norm:
            q = self._norm_heads(q, self.q_norm)
            k = self._norm_heads(k, self.k_norm)
        return torch.cat([q, k, v], dim=1), gate

    # Autograd will keep the result, which it cannot do with a tensor that was made in inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _find_balance(self, hidden_size: int, input_norm: Norm | None) -> Tensor:
        """The multipliers that even out the keys' channels. key_balance.py says why."""
        x = probes(hidden_size, self.ops.kernels.device)
        qkv, _ = self._project(normalize(self.ops, x, input_norm))
        return balancing_multipliers(qkv, self.heads)

    def _norm_heads(self, x: Tensor, norm: Norm) -> Tensor:
        """The norm is as wide as one head, or as all of them."""
        rows = x.float().contiguous().view(-1, len(norm.weight))
        return self.ops.rms_norm(rows, norm).view(x.shape)


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, layer: str, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        module = f"{layer}.linear_attn"
        self.gates = weights.linears[f"{module}.in_proj_b"]
        self.qkvz = weights.linears[f"{module}.in_proj_qkv"]
        self.output = weights.linears[f"{module}.out_proj"]
        small = weights.small_weights
        self.recurrence = DeltaWeights(
            name=module,
            taps=small[f"{module}.conv1d.weight"].squeeze(1).T.contiguous(),
            a_log=small[f"{module}.A_log"],
            dt_bias=small[f"{module}.dt_bias"],
            norm_weight=small[f"{module}.norm.weight"],
            eps=weights.config.rms_norm_eps,
        )

    def new_cache(self, num_states: int) -> States:
        """Slots that each hold one sequence's state in this layer."""
        return self.ops.kernels.delta.new_states(num_states, self.spec.heads)

    def forward(self, x: Tensor, residual: Tensor | None, batch: TokenBatch, cache: States) -> Tensor:
        ops = self.ops
        gates = ops.linear(x, self.gates, dtype=float32)
        qkvz = ops.linear(x, self.qkvz)
        mixed = ops.gated_delta(qkvz, gates, self.recurrence, batch, cache, self.spec.heads)
        return ops.linear(mixed, self.output, residual=residual, multiplier=self.multiplier, dtype=float32)
