"""The blocks of a decoder layer. Each reads the fp32 residual stream and returns it with its own part added."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, float32

from qarl.kernels import autograd as ops
from qarl.kernels.batch import TokenBatch
from qarl.model.config import Experts
from qarl.model.weights import Weights


@dataclass(frozen=True)
class Parts:
    """The GEMMs and norms of one version, with where their gradients go."""

    weights: Weights
    gradients: ops.GradientBuffers | None

    def linear(self, name: str) -> ops.Linear:
        return replace(self.weights.linears[name], sink=self.gradients)

    def norm(self, name: str) -> ops.Norm:
        return replace(self.weights.norms[name], sink=self.gradients)


class Attention:
    def __init__(self, parts: Parts, layer: str, rope: Tensor) -> None:
        name = f"{layer}.self_attn"
        self.kernels, self.config, self.rope = parts.weights.kernels, parts.weights.config, rope
        self.norm = parts.norm(f"{layer}.input_layernorm")
        self.qkv = parts.linear(f"{name}.q_proj")
        self.out = parts.linear(f"{name}.o_proj")
        self.head_norms = [parts.norm(f"{name}.{part}_norm") for part in "qk" if self.config.qk_norm]

    def __call__(self, x: Tensor, batch: TokenBatch, cache: Tensor) -> Tensor:
        kernels, heads = self.kernels, self.config.heads
        qkv = ops.linear(kernels, ops.rms_norm(kernels, x, self.norm), self.qkv)
        if self.head_norms:
            *rotated, v = qkv.split(heads.widths, dim=1)
            normed = [
                ops.rms_norm(kernels, part.float().contiguous().view(-1, heads.size), norm).view(part.shape)
                for part, norm in zip(rotated, self.head_norms, strict=True)
            ]
            qkv = torch.cat([*normed, v], dim=1)
        mixed = ops.attention(kernels, qkv, self.rope, batch, cache, heads)
        return ops.linear(kernels, mixed, self.out, None, x, self.config.residual_multiplier, float32)


class Mlp:
    def __init__(self, parts: Parts, layer: str, name: str = "mlp") -> None:
        self.kernels, self.multiplier = parts.weights.kernels, parts.weights.config.residual_multiplier
        self.norm = parts.norm(f"{layer}.post_attention_layernorm")
        self.gate_up = parts.linear(f"{layer}.{name}.gate_proj")
        self.down = parts.linear(f"{layer}.{name}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.kernels
        inner = ops.swiglu(kernels, ops.linear(kernels, ops.rms_norm(kernels, x, self.norm), self.gate_up))
        return ops.linear(kernels, inner, self.down, None, x, self.multiplier, float32)


class Moe(Mlp):
    """Tokens are sorted by expert, so that all experts run as one grouped GEMM. No expert has a capacity."""

    def __init__(self, parts: Parts, layer: str, experts: Experts) -> None:
        super().__init__(parts, layer, "mlp.experts")
        self.experts = experts
        self.router = parts.linear(f"{layer}.mlp.gate")
        self.boundaries = torch.arange(experts.count + 1, device=self.kernels.device)
        self.choices: list[Tensor] | None = None
        """While this is a list, each forward adds the experts that it chose."""

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.kernels
        normed = ops.rms_norm(kernels, x, self.norm)
        logits = ops.linear(kernels, normed, self.router, dtype=float32)
        chosen, shares = ops.route(kernels, logits, self.experts.top_k, self.experts.renormalize)
        if self.choices is not None:
            self.choices.append(chosen)
        by_expert, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(by_expert, self.boundaries, out_int32=True)
        places = order.argsort().view_as(chosen)
        inner = ops.swiglu(kernels, ops.linear(kernels, ops.dispatch(normed, order, places), self.gate_up, offsets))
        return ops.combine(kernels, ops.linear(kernels, inner, self.down, offsets), places, shares, x, self.multiplier)
