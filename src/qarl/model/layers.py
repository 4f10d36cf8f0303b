"""The forward of a layer and of its MLPs. The mixers are in mixers.py.

A mixer or an MLP takes its bf16 input and the fp32 residual stream. It returns the stream with its own output added,
since the last kernel does that addition as it writes. Given no stream, it returns its output alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32

from qarl.kernels.autograd import Norm, Ops
from qarl.kernels.batch import TokenBatch
from qarl.model.mixers import Attention, Cache, DeltaNet, normalize
from qarl.model.specs import AttentionSpec, LayerSpec, MlpSpec, MoeSpec
from qarl.model.weights import Weights
from qarl.quant.formats import Format


class Mlp:
    def __init__(self, spec: MlpSpec, layer: str, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.gate_up = weights.linears[f"{layer}.mlp.gate_proj"]
        self.down = weights.linears[f"{layer}.mlp.down_proj"]
        # All layers together may keep a byte of `gate_up` for every three parameters. The early ones go first.
        depth = 1 + int(layer.rpartition(".")[2])
        self.most_bytes_kept = weights.config.num_parameters // (3 * depth)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        ops = self.ops
        gate_up = ops.gate_up(x, self.gate_up, self.most_bytes_kept)
        activated = ops.swiglu(gate_up, self.spec.activation)
        return ops.linear(activated, self.down, residual=residual, multiplier=self.multiplier, dtype=float32)


class SharedExpert:
    def __init__(self, layer: str, weights: Weights, ops: Ops) -> None:
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.gate = weights.linears[f"{layer}.mlp.shared_expert_gate"]
        self.gate_up = weights.linears[f"{layer}.mlp.shared_expert.gate_proj"]
        self.down = weights.linears[f"{layer}.mlp.shared_expert.down_proj"]

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        ops = self.ops
        activated = ops.swiglu(ops.linear(x, self.gate_up))
        # The gate is one number for each token, so it can come before `down`, which then adds to the stream itself.
        gated = ops.sigmoid_gate(activated, ops.linear(x, self.gate))
        return ops.linear(gated, self.down, residual=residual, multiplier=self.multiplier, dtype=float32)


class Moe:
    """Tokens are sorted by expert, so that all experts run as one grouped GEMM. No expert has a capacity."""

    def __init__(self, spec: MoeSpec, layer: str, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.ops = ops
        self.multiplier = weights.config.residual_multiplier
        self.router = weights.linears[f"{layer}.mlp.gate"]
        self.gate_up = weights.linears[f"{layer}.mlp.experts.gate_proj"]
        self.down = weights.linears[f"{layer}.mlp.experts.down_proj"]
        self.shared = SharedExpert(layer, weights, ops) if spec.shared_size else None
        self.expert_ids = torch.arange(spec.num_experts + 1, device=weights.kernels.device)
        self.choices: list[Tensor] | None = None
        """While this is a list, each forward appends the experts that it chose."""

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        assert residual is not None, "no family has a norm after its experts"
        if self.shared:
            residual = self.shared.forward(x, residual)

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


class Layer:
    def __init__(self, spec: LayerSpec, name: str, weights: Weights, ops: Ops, cache_format: Format) -> None:
        def find(norm: str | None) -> Norm | None:
            return weights.norm(f"{name}.{norm}") if norm else None

        self.name = name
        self.ops = ops
        self.norm_before_mixer = find(spec.norm_before_mixer)
        self.norm_after_mixer = find(spec.norm_after_mixer)
        self.norm_before_mlp = find(spec.norm_before_mlp)
        self.norm_after_mlp = find(spec.norm_after_mlp)

        self.mixer: Attention | DeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = Attention(spec.mixer, name, weights, ops, self.norm_before_mixer, cache_format)
        else:
            self.mixer = DeltaNet(spec.mixer, name, weights, ops)
        self.mlp: Mlp | Moe
        if isinstance(spec.mlp, MlpSpec):
            self.mlp = Mlp(spec.mlp, name, weights, ops)
        else:
            self.mlp = Moe(spec.mlp, name, weights, ops)

    def new_cache(self, num_pages: int, num_states: int) -> Cache:
        return self.mixer.new_cache(num_states if self.mixer.spec.is_recurrent else num_pages)

    def forward(self, x: Tensor, batch: TokenBatch, cache: Any) -> Tensor:
        """`cache` is of the kind that `new_cache` gives."""
        mix = partial(self.mixer.forward, batch=batch, cache=cache)
        x = self._add_branch(x, self.norm_before_mixer, mix, self.norm_after_mixer)
        return self._add_branch(x, self.norm_before_mlp, self.mlp.forward, self.norm_after_mlp)

    def _add_branch(self, x: Tensor, before: Norm | None, branch: Callable[..., Tensor], after: Norm | None) -> Tensor:
        inputs = normalize(self.ops, x, before)
        if after is None:
            return branch(inputs, residual=x)
        return x + self.ops.rms_norm(branch(inputs, residual=None), after)
