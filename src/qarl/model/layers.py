"""The forward of each kind of layer spec.

A mixer or an MLP takes its normalized input and the fp32 residual stream. It returns the stream with its own output
added, since the last kernel does that addition as it writes.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, float32

from qarl.kernels.autograd import Norm, Ops
from qarl.kernels.batch import TokenBatch
from qarl.model.key_balance import balancing_multipliers, probes
from qarl.model.rope import rope_table
from qarl.model.specs import AttentionSpec, LayerSpec, MlpSpec, MoeSpec
from qarl.model.weights import Weights
from qarl.quant.formats import INT8, Format


class Attention:
    def __init__(
        self, spec: AttentionSpec, layer: str, weights: Weights, ops: Ops, input_norm: Norm, cache_format: Format
    ) -> None:
        self.spec = spec
        self.heads = replace(spec.heads, cache_format=cache_format)
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.rope = rope_table(spec.rope, weights.kernels.device)
        self.qkv = weights.linears[f"{layer}.self_attn.q_proj"]
        self.output = weights.linears[f"{layer}.self_attn.o_proj"]
        if spec.qk_norm:
            self.q_norm = weights.norms[f"{layer}.self_attn.q_norm"]
            self.k_norm = weights.norms[f"{layer}.self_attn.k_norm"]
        self.balance = self._find_balance(input_norm) if cache_format is INT8 else None

    def new_cache(self, num_pages: int) -> Tensor:
        """Pages for this layer's keys and values."""
        return self.ops.kernels.new_cache(num_pages, self.heads)

    def forward(self, x: Tensor, residual: Tensor, batch: TokenBatch, cache: Tensor) -> Tensor:
        ops = self.ops
        qkv = self._project(x)
        if self.balance is not None:
            qkv = qkv * self.balance
        attended = ops.attention(qkv, self.rope, batch, cache, self.heads)
        return ops.linear(attended, self.output, residual=residual, multiplier=self.multiplier, dtype=float32)

    def _project(self, x: Tensor) -> Tensor:
        """Queries, keys and values, before RoPE."""
        qkv = self.ops.linear(x, self.qkv)
        if not self.spec.qk_norm:
            return qkv
        q, k, v = qkv.split(self.heads.qkv_sizes, dim=1)
        q = self._norm_each_head(q, self.q_norm)
        k = self._norm_each_head(k, self.k_norm)
        return torch.cat([q, k, v], dim=1)

    # Autograd will keep the result, which it cannot do with a tensor that was made in inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _find_balance(self, input_norm: Norm) -> Tensor:
        """The multipliers that even out the keys' channels. key_balance.py says why."""
        x = probes(len(input_norm.weight), self.ops.kernels.device)
        qkv = self._project(self.ops.rms_norm(x, input_norm))
        return balancing_multipliers(qkv, self.heads)

    def _norm_each_head(self, x: Tensor, norm: Norm) -> Tensor:
        by_head = x.float().contiguous().view(-1, self.spec.heads.head_dim)
        return self.ops.rms_norm(by_head, norm).view(x.shape)


class Mlp:
    def __init__(self, spec: MlpSpec, layer: str, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.gate_up = weights.linears[f"{layer}.mlp.gate_proj"]
        self.down = weights.linears[f"{layer}.mlp.down_proj"]
        # All layers together may keep a byte of `gate_up` for every three parameters. The early ones go first.
        depth = 1 + int(layer.rpartition(".")[2])
        self.most_bytes_kept = weights.config.num_parameters // (3 * depth)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        ops = self.ops
        gate_up = ops.gate_up(x, self.gate_up, self.most_bytes_kept)
        activated = ops.swiglu(gate_up)
        return ops.linear(activated, self.down, residual=residual, multiplier=self.multiplier, dtype=float32)


class Moe:
    """Tokens are sorted by expert, so that all experts run as one grouped GEMM. No expert has a capacity."""

    def __init__(self, spec: MoeSpec, layer: str, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.router = weights.linears[f"{layer}.mlp.gate"]
        self.gate_up = weights.linears[f"{layer}.mlp.experts.gate_proj"]
        self.down = weights.linears[f"{layer}.mlp.experts.down_proj"]
        self.expert_ids = torch.arange(spec.num_experts + 1, device=weights.kernels.device)
        self.choices: list[Tensor] | None = None
        """While this is a list, each forward appends the experts that it chose."""

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        ops = self.ops
        router_logits = ops.linear(x, self.router, dtype=float32)
        experts, expert_weights = ops.route(router_logits, self.spec.top_k, self.spec.renormalize)
        if self.choices is not None:
            self.choices.append(experts)

        # Expert e gets rows offsets[e] to offsets[e + 1]. `places` holds the rows that each token is copied to.
        sorted_experts, order = experts.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_experts, self.expert_ids, out_int32=True)
        places = order.argsort().view_as(experts)

        inputs = ops.dispatch(x, order, places)
        gate_up = ops.linear(inputs, self.gate_up, offsets)
        outputs = ops.linear(ops.swiglu(gate_up), self.down, offsets)
        return ops.combine(outputs, places, expert_weights, residual, self.multiplier)


_CLASS_OF_SPEC: dict[type, Any] = {AttentionSpec: Attention, MlpSpec: Mlp, MoeSpec: Moe}


class Layer:
    def __init__(self, spec: LayerSpec, name: str, weights: Weights, ops: Ops, cache_format: Format) -> None:
        self.name = name
        self.ops = ops
        self.norm_before_mixer = weights.norms[f"{name}.{spec.norm_before_mixer}"]
        mixer_class = _CLASS_OF_SPEC[type(spec.mixer)]
        self.mixer: Attention = mixer_class(spec.mixer, name, weights, ops, self.norm_before_mixer, cache_format)
        self.norm_before_mlp = weights.norms[f"{name}.{spec.norm_before_mlp}"]
        self.mlp: Mlp | Moe = _CLASS_OF_SPEC[type(spec.mlp)](spec.mlp, name, weights, ops)

    def new_cache(self, num_pages: int, num_states: int) -> Tensor:
        return self.mixer.new_cache(num_states if self.mixer.spec.is_recurrent else num_pages)

    def forward(self, x: Tensor, batch: TokenBatch, cache: Tensor) -> Tensor:
        normed = self.ops.rms_norm(x, self.norm_before_mixer)
        x = self.mixer.forward(normed, x, batch, cache)
        normed = self.ops.rms_norm(x, self.norm_before_mlp)
        return self.mlp.forward(normed, x)
