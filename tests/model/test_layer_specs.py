"""The families that go beyond Llama's layer: their options, their published configs, and what stays unquantized."""

import json

import pytest
import tiny
import torch
import transformers
from backends import same_bits
from model.test_families import assert_matches_transformers

import qarl
from qarl.errors import QarlError
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.quant.settings import QuantSettings

OLMO = "allenai/OLMo-2-0425-1B-Instruct"

# The keys and values of published configs, with fewer layers.
QWEN3_5 = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_attention_heads": 16,
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "use_cache": True,
    "vocab_size": 248320,
}
QWEN3_5_4B = QWEN3_5 | {
    "model_type": "qwen3_5_text",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
QWEN3_5_35B_A3B = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 2,
    "router_aux_loss_coef": 0.001,
    "shared_expert_intermediate_size": 512,
}
GEMMA_3_12B = {
    "model_type": "gemma3_text",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "attn_logit_softcapping": None,
    "cache_implementation": "hybrid",
    "final_logit_softcapping": None,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "max_position_embeddings": 131072,
    "num_attention_heads": 16,
    "num_hidden_layers": 6,
    "num_key_value_heads": 8,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_local_base_freq": 10000,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "rope_theta": 1000000,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "torch_dtype": "bfloat16",
}


@pytest.mark.parametrize("raw", [QWEN3_5_4B, QWEN3_5_35B_A3B, GEMMA_3_12B], ids=lambda raw: raw["model_type"])
def test_a_published_config_loads_without_a_warning_and_has_transformers_weights(caplog, raw):
    config = read_config(raw)
    assert not caplog.records
    with torch.device("meta"):
        oracle = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**raw))
    assert config.num_parameters == oracle.num_parameters()


def test_gemmas_older_keys_give_each_kind_of_layer_its_window_and_its_rope():
    mixers = [layer.mixer for layer in read_config(GEMMA_3_12B).layers]
    described = [(each.heads.window, each.rope.rope_theta, each.rope.factor) for each in mixers]
    assert described == [(1024, 1e4, 1)] * 5 + [(None, 1e6, 8)]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo2", {"attention_bias": True, "num_key_value_heads": 6}),
        ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_5_text", {"attention_bias": True, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_each_switch_matches_transformers(tmp_path, family, changes):
    assert_matches_transformers(tiny.save(tmp_path, family, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo2", {"clip_qkv": 8.0}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"hidden_activation": "gelu"}),
        ("gemma3_text", {"query_pre_attn_scalar": 0}),
        ("gemma3_text", {"sliding_window": None}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
        ("qwen3_5_text", {"mamba_ssm_dtype": "bfloat16"}),
        ("qwen3_5_text", {"hidden_act": "gelu"}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "sliding_attention"]}),
        ("qwen3_5_text", {"linear_num_key_heads": 3}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 0}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
        ("qwen3_5_moe_text", {"output_router_logits": True}),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_what_is_not_implemented_is_refused_by_its_key(tiny_model, family, changes):
    [key] = changes
    raw = json.loads((tiny_model(family) / "config.json").read_text())
    with pytest.raises(QarlError, match=key):
        read_config(raw | changes)


def test_small_gates_are_neither_quantized_nor_adapted(tiny_model):
    config = ModelFolder(tiny_model("qwen3_5_moe_text")).config
    plan = make_plan(config, QuantSettings(scheme="w4a8", unquantized=["in_proj_a", "in_proj_b", "shared_expert_gate"]))
    expected = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"}
    for module in ("mlp.experts", "mlp.shared_expert"):
        expected |= {f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj"}

    def in_first_layer(names):
        return {name.removeprefix("model.layers.0.") for name in names if name.startswith("model.layers.0.")}

    assert in_first_layer(name for name, scheme in plan.items() if scheme.weights.bits == 4) == expected
    assert in_first_layer(name.partition(".lora_")[0] for name in config.trained_shapes(lora_rank=2)) == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmo2", {"scheme": "w4a8", "lora_rank": 2}),
        ("gemma3_text", {"scheme": "w8a8", "kv_cache": "int8", "recompute_activations": True}),
        ("qwen3_5_text", {"scheme": "w4a8", "lora_rank": 2, "kv_cache": "int8"}),
        ("qwen3_5_moe_text", {"scheme": "w8a8", "optimizer": "muon", "recompute_activations": True}),
    ],
)
def test_a_calibrated_learner_trains_exactly_and_saves_its_policy(tiny_model, tmp_path, family, settings):
    learner = qarl.Learner(tiny_model(family), calibration="auto", lr=1e-3, **settings)
    prompt = tiny.random_ids(14)
    for seed in range(2):
        rollouts = learner.policy.generate([prompt], samples=2, max_new_tokens=8, seed=seed)
        assert learner.forward_backward(rollouts, [1.0, -1.0])["mismatch/max_abs"] == 0
        assert learner.optim_step()["weights/flipped"] > 0
    learner.save(tmp_path / "saved")
    ours, saved = (each.logprobs(prompt, prompt) for each in (learner.policy, qarl.load(tmp_path / "saved")))
    assert same_bits(ours, saved)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_published_olmo_is_exact_and_close_to_transformers_in_fp32(caplog):
    policy = qarl.load(OLMO, scheme="bf16")
    assert not [record for record in caplog.records if record.name.startswith("qarl")]
    rollouts = policy.generate(["Why is the sky blue?", "What is 17 * 23?"], samples=1, max_new_tokens=24)
    assert all(same_bits(policy.logprobs(each.prompt_ids, each.token_ids), each.logprobs) for each in rollouts)
    del policy

    oracle = transformers.AutoModelForCausalLM.from_pretrained(ModelFolder(OLMO).path, dtype=torch.float32)
    with torch.no_grad():
        expected = [tiny.transformers_logprobs(oracle, each.prompt_ids, each.token_ids) for each in rollouts]
    gaps = torch.cat([each.logprobs for each in rollouts]) - torch.cat(expected)
    assert gaps.abs().mean() < 0.02
