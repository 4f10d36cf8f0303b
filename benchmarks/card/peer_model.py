"""The stand-in peer's model: Qwen in bf16 on torch's own operators, which on a card are cuBLAS and SDPA.

It shares no kernel with qarl. As serving engines do, it fuses q, k and v, and gate and up.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.model.config import EMBEDDING, FINAL_NORM, ModelConfig, layer_name
from qarl.model.folder import ModelFolder
from qarl.model.rope import rope_table
from qarl.model.specs import AttentionSpec, MoeSpec

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's index and its queries, keys and values, all [batch, heads, tokens, head_dim], to its output."""


def fused_weights(folder: ModelFolder) -> dict[str, Tensor]:
    """Each GEMM goes by the name of its first matrix."""
    config = folder.config
    weights = {name: folder.value(f"{name}.weight") for name in (EMBEDDING, *config.norms)}
    for gemm in config.gemms:
        weights[gemm.name] = torch.cat([folder.value(f"{name}.weight") for name in gemm.shapes], dim=-2)
        if gemm.bias:
            weights[f"{gemm.name}.bias"] = torch.cat([folder.value(f"{name}.bias") for name in gemm.shapes])
    return weights


def attend_causally(index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)


class PeerModel:
    def __init__(self, config: ModelConfig, weights: dict[str, Tensor]) -> None:
        self.config = config
        self.weights = weights
        embedding = weights[EMBEDDING]
        cos, sin = rope_table(config.layers[0].mixer.rope, embedding.device).to(embedding.dtype).chunk(2, dim=1)
        self._cos = torch.cat([cos, cos], dim=1)
        self._signed_sin = torch.cat([-sin, sin], dim=1)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The head's inputs, for [batch, tokens] ids. All sequences are at the same `positions`."""
        x = F.embedding(tokens, self.weights[EMBEDDING])
        rotation = self._cos[positions, None], self._signed_sin[positions, None]
        for index, layer in enumerate(self.config.layers):
            name = layer_name(index)
            normed = self._norm(x, f"{name}.input_layernorm")
            queries, keys, values = self._project(normed, f"{name}.self_attn", layer.mixer, rotation)
            attended = attend(index, queries, keys, values).transpose(1, 2).flatten(2)
            x = x + self._linear(attended, f"{name}.self_attn.o_proj")

            normed = self._norm(x, f"{name}.post_attention_layernorm")
            if isinstance(layer.mlp, MoeSpec):
                x = x + self._experts(normed.flatten(0, 1), f"{name}.mlp", layer.mlp).view_as(x)
            else:
                activated = _swiglu(self._linear(normed, f"{name}.mlp.gate_proj"))
                x = x + self._linear(activated, f"{name}.mlp.down_proj")
        return self._norm(x, FINAL_NORM)

    def log_softmax(self, hidden: Tensor) -> Tensor:
        return self._linear(hidden, self.config.head).log_softmax(-1, dtype=torch.float32)

    def _project(self, x: Tensor, name: str, spec: AttentionSpec, rotation: tuple[Tensor, Tensor]) -> list[Tensor]:
        heads = spec.heads
        qkv = self._linear(x, f"{name}.q_proj").unflatten(-1, (-1, heads.head_dim))
        qk, values = qkv.split([heads.num_heads + heads.num_kv_heads, heads.num_kv_heads], dim=2)
        if spec.qk_norm:
            queries, keys = qk.split(heads.num_heads, dim=2)
            qk = torch.cat([self._norm(queries, f"{name}.q_norm"), self._norm(keys, f"{name}.k_norm")], dim=2)
        cos, signed_sin = rotation
        qk = torch.addcmul(qk * cos, qk.roll(heads.head_dim // 2, dims=-1), signed_sin)
        queries, keys = qk.split(heads.num_heads, dim=2)
        return [part.transpose(1, 2) for part in (queries, keys, values)]

    def _experts(self, x: Tensor, name: str, spec: MoeSpec) -> Tensor:
        logits, experts = self._linear(x, f"{name}.gate").topk(spec.top_k)
        shares = logits.softmax(-1)
        sorted_experts, order = experts.flatten().sort()
        expert_ids = torch.arange(spec.num_experts, device=x.device)
        ends = torch.searchsorted(sorted_experts, expert_ids, right=True, out_int32=True)

        inputs = x.index_select(0, order // spec.top_k)
        gate_up = F.grouped_mm(inputs, self.weights[f"{name}.experts.gate_proj"].mT, offs=ends)
        outputs = F.grouped_mm(_swiglu(gate_up), self.weights[f"{name}.experts.down_proj"].mT, offs=ends)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, experts.shape)
        return (by_token * shares[:, :, None]).sum(1)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[name], self.config.rms_norm_eps)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
