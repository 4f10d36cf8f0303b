"""Granite MoE: Granite 3 with experts in every layer."""

from typing import Any

from qarl.model.config import ModelConfig
from qarl.model.families.granite import GRANITE_KEYS, read_granite
from qarl.model.layouts import Layouts
from qarl.model.specs import MoeSpec

KEYS = {*GRANITE_KEYS, "num_experts_per_tok", "num_local_experts"}

LAYOUTS = Layouts(
    published={
        "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
        "mlp.experts.gate_proj.weight": "block_sparse_moe.input_linear.weight",
        "mlp.experts.up_proj.weight": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj.weight": "block_sparse_moe.output_linear.weight",
    },
    in_memory={
        "mlp.gate.weight": "block_sparse_moe.router.weight",
        "mlp.experts.gate_proj.weight": "block_sparse_moe.experts.gate_up_proj",
        "mlp.experts.up_proj.weight": "block_sparse_moe.experts.gate_up_proj",
        "mlp.experts.down_proj.weight": "block_sparse_moe.experts.down_proj",
    },
    per_expert={
        "mlp.experts.gate_proj.weight": "block_sparse_moe.experts.{expert}.gate_proj.weight",
        "mlp.experts.up_proj.weight": "block_sparse_moe.experts.{expert}.up_proj.weight",
        "mlp.experts.down_proj.weight": "block_sparse_moe.experts.{expert}.down_proj.weight",
    },
)


def read(hf: Any) -> ModelConfig:
    moe = MoeSpec(hf.intermediate_size, hf.num_local_experts, hf.num_experts_per_tok, renormalize=True)
    return read_granite(hf, moe, LAYOUTS)
