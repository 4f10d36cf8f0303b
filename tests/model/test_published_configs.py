"""Configs with the keys and spellings of published models whose weights the tests do not fetch."""

import json

import pytest
import torch
import transformers

from qarl.model.folder import ModelFolder

_USUAL = {"attention_dropout": 0.0, "initializer_range": 0.02, "torch_dtype": "bfloat16", "use_cache": True}


def sizes(hidden, intermediate, layers, heads, kv_heads, vocab, positions):
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    values = dict(zip(keys, [hidden, intermediate, layers, heads, kv_heads], strict=True))
    return _USUAL | values | {"vocab_size": vocab, "max_position_embeddings": positions}


MISTRAL = sizes(4096, 14336, 32, 32, 8, 32000, 32768) | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "sliding_window": 4096,
    "tie_word_embeddings": False,
}
MISTRAL_SMALL = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "image_token_index": 10,
    "multimodal_projector_bias": False,
    "projector_hidden_act": "gelu",
    "spatial_merge_size": 2,
    "text_config": sizes(5120, 32768, 40, 32, 8, 131072, 131072)
    | {"model_type": "mistral", "head_dim": 128, "rope_theta": 1e9, "sliding_window": None},
    "vision_config": {"model_type": "pixtral"},
    "vision_feature_layer": -1,
}
SMOLLM3 = sizes(2048, 11008, 36, 16, 4, 128256, 65536) | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "attention_bias": False,
    "layer_types": ["full_attention"] * 36,
    "max_window_layers": 28,
    "mlp_bias": False,
    "no_rope_layer_interval": 4,
    "no_rope_layers": [1, 1, 1, 0] * 9,
    "pretraining_tp": 2,
    "rope_scaling": None,
    "rope_theta": 5000000.0,
    "sliding_window": None,
    "use_sliding_window": False,
}
PHI3 = sizes(3072, 8192, 32, 32, 32, 32064, 4096) | {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "attention_bias": False,
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    "embd_pdrop": 0.0,
    "original_max_position_embeddings": 4096,
    "resid_pdrop": 0.0,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "sliding_window": 2047,
}
PHI4_MINI = (PHI3 | sizes(3072, 8192, 32, 24, 8, 200064, 131072)) | {
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": list(range(1, 49))},
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
GEMMA3_1B = sizes(1152, 6912, 26, 4, 1, 262144, 32768) | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "cache_implementation": "hybrid",
    "eos_token_id": [1, 106],
    "final_logit_softcapping": None,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}
GEMMA3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "boi_token_index": 255999,
    "eoi_token_index": 256000,
    "eos_token_id": [1, 106],
    "image_token_index": 262144,
    "initializer_range": 0.02,
    "mm_tokens_per_image": 256,
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
    "torch_dtype": "bfloat16",
    "vision_config": {"model_type": "siglip_vision_model"},
}
_QWEN3_5_TEXT = sizes(1024, 3584, 24, 8, 2, 248320, 262144) | {
    "model_type": "qwen3_5_text",
    "attention_bias": False,
    "attn_output_gate": True,
    "eos_token_id": 248044,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
}
QWEN3_5 = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "image_token_id": 248056,
    "text_config": _QWEN3_5_TEXT | {"tie_word_embeddings": True},
    "tie_word_embeddings": True,
    "video_token_id": 248057,
    "vision_config": {"model_type": "qwen3_5"},
    "vision_end_token_id": 248054,
    "vision_start_token_id": 248053,
}
QWEN3_5_MOE = QWEN3_5 | {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": {key: value for key, value in _QWEN3_5_TEXT.items() if key != "intermediate_size"}
    | {
        "model_type": "qwen3_5_moe_text",
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
        "shared_expert_intermediate_size": 512,
    },
    "tie_word_embeddings": False,
    "vision_config": {"model_type": "qwen3_5_moe"},
}

# Each has a config, the positions that it allows, and the windows of its attention layers.
CASES = {
    "Mistral-7B-v0.1": (MISTRAL, 32768, {4096}),
    "Mistral-Small-3.1": (MISTRAL_SMALL, 131072, {None}),
    "SmolLM3-3B": (SMOLLM3, 65536, {None}),
    "Phi-3-mini-4k": (PHI3, 4096, {2047}),
    "Phi-4-mini": (PHI4_MINI, 4096, {None}),
    "gemma-3-1b": (GEMMA3_1B, 32768, {512, None}),
    "gemma-3-4b": (GEMMA3_4B, 131072, {1024, None}),
    "Qwen3.5": (QWEN3_5, 262144, {None}),
    "Qwen3.5-MoE": (QWEN3_5_MOE, 262144, {None}),
}


@pytest.mark.parametrize(("raw", "positions", "windows"), CASES.values(), ids=CASES)
def test_it_is_read_without_a_warning_and_has_the_weights_of_transformers(tmp_path, caplog, raw, positions, windows):
    (tmp_path / "config.json").write_text(json.dumps(raw))
    config = ModelFolder(tmp_path).config
    assert not [record for record in caplog.records if record.name.startswith("qarl")]
    assert config.max_positions == positions
    assert {layer.mixer.heads.window for layer in config.layers if not layer.mixer.is_recurrent} == windows

    with torch.device("meta"):
        text_config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        assert config.num_parameters == transformers.AutoModelForCausalLM.from_config(text_config).num_parameters()


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("raw", "changes", "named"),
    [
        (QWEN3_5["text_config"], {"rope_scaling": _YARN}, "rope_parameters' rope_theta"),
        (QWEN3_5["text_config"], {"rope_theta": 5.0}, "rope_theta = 5.0"),
        (QWEN3_5["text_config"], {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (MISTRAL, {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "rope_theta"),
        (GEMMA3_1B, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters' factor"),
        (PHI3, {"use_sliding_window": False}, "use_sliding_window"),
        (PHI3, {"layer_types": ["full_attention"] * 32}, "layer_types"),
    ],
)
def test_a_value_that_another_key_overrides_is_named(tmp_path, caplog, raw, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(raw | changes))
    assert ModelFolder(tmp_path).config.layers
    [warning] = [record.getMessage() for record in caplog.records if record.name.startswith("qarl")]
    assert named in warning.partition("Give")[0]


def test_a_top_level_original_context_comes_first_as_in_transformers(tmp_path):
    raw = MISTRAL | {"rope_scaling": _YARN, "original_max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(theirs)
    ours = ModelFolder(tmp_path).config.layers[0].mixer.rope
    assert ours.original_max_position_embeddings == theirs.rope_parameters["original_max_position_embeddings"] == 1024
