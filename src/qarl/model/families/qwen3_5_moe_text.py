"""Qwen3.5-MoE's text model: Qwen3.5 with experts, and a shared one, in every layer."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.families import qwen3_5_text, qwen3_moe
from qarl.model.specs import MoeSpec, require_positive

KEYS = {
    *qwen3_5_text.KEYS,
    "moe_intermediate_size",
    "num_experts",
    "num_experts_per_tok",
    "shared_expert_intermediate_size",
}


def read(hf: Any) -> ModelConfig:
    shared_size = hf.shared_expert_intermediate_size
    require_positive(shared_expert_intermediate_size=shared_size)
    moe = MoeSpec(
        hf.moe_intermediate_size, hf.num_experts, hf.num_experts_per_tok, renormalize=True, shared_size=shared_size
    )
    return qwen3_5_text.read_qwen3_5(hf, moe, qwen3_moe.LAYOUTS)
