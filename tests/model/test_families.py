"""Each family's forward against transformers, and what a config.json may hold."""

import json
import math
import shutil

import pytest
import torch
from tiny import FAMILIES, edit_json, make_model, make_tokenizer, random_ids, transformers_logprobs
from transformers import AutoModelForCausalLM

import qarl
from qarl.errors import QarlError
from qarl.model.families import model_types, qwen3_moe, read_config
from qarl.model.folder import ModelFolder

PROMPT, RESPONSE = random_ids(21), random_ids(60, seed=1)
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
YARN, LONGROPE = (FAMILIES[family]["rope_parameters"] for family in ("smollm3", "phi3"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE4 = "ibm-granite/granite-4.0-350m"


def assert_matches_transformers(folder):
    """A rounding may tip a router, so the typical token is held tightly and the mean less so."""
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = qarl.load(folder, scheme="bf16").logprobs(PROMPT, RESPONSE, 0.7)
    gap = (ours - transformers_logprobs(oracle, PROMPT, RESPONSE, 0.7)).abs()
    assert gap.median() < 0.012 and gap.mean() < 0.02


def test_every_family_has_a_tiny_model():
    assert sorted(FAMILIES) == model_types()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tiny_model, family):
    assert_matches_transformers(tiny_model(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("llama", {"head_dim": 10, "num_key_value_heads": 6, "rms_norm_eps": 0.01}),
        ("llama", {"attention_dropout": 0.5}),
        ("qwen2", {"head_dim": 24, "sliding_window": 4, "max_window_layers": 0}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True, **WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3_moe", WINDOW),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_moe", {"num_experts_per_tok": 5}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False, "num_experts_per_tok": 1}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True, **WINDOW}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2, "rope_parameters": None}),
        ("phi3", {"rope_parameters": None, "sliding_window": None, "resid_pdrop": 0.5, "embd_pdrop": 0.5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_each_switch_matches_transformers(tmp_path, family, changes):
    make_model(family, **changes).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    "scaling",
    [None, {"type": "linear", "factor": 2}, {**FAMILIES["llama"]["rope_parameters"], "rope_theta": 700}],
    ids=["plain", "linear", "llama3"],
)
def test_the_rope_keys_of_older_configs_are_read(tiny_model, tmp_path, scaling):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    scaling = scaling and {key: value for key, value in scaling.items() if key != "rope_theta"}
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=700, rope_scaling=scaling)
    assert_matches_transformers(folder)
    opened = ModelFolder(folder)
    assert opened.config.layers[0].mixer.rope.rope_theta == 700
    assert opened.raw_config == json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_both_layouts_of_experts_give_the_same_bits(tiny_model, tmp_path, family):
    make_model(family).save_pretrained(tmp_path, save_original_format=False)
    make_tokenizer().save_pretrained(tmp_path)
    folders = tmp_path, tiny_model(family)
    assert [b"experts.gate_up_proj" in (each / "model.safetensors").read_bytes() for each in folders] == [True, False]
    assert torch.equal(*(qarl.load(folder).logprobs(PROMPT, RESPONSE) for folder in folders))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_files_of_any_float_type_match_transformers(tmp_path, dtype):
    make_model("qwen3_moe").to(dtype).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path)


@pytest.fixture
def raw(tiny_model):
    return lambda family: json.loads((tiny_model(family) / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2"),
        ("llama", {"model_type": None}, "no model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_theta": 9.0, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 64}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {**WINDOW, "layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("mistral", {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral", {"no_rope_layers": [0, 1]}, "no_rope_layers"),
        ("phi3", {"attention_bias": True}, "attention_bias"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("phi3", {"full_attn_mod": 2}, "full_attn_mod"),
        ("phi3", {"rope_parameters": {**LONGROPE, "short_mscale": 1.2}}, "short_mscale"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3_moe", {"output_router_logits": True}, "output_router_logits"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 32}, "shared_expert_intermediate_size"),
        ("granitemoe", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "layer_types"),
        ("granitemoehybrid", {"layer_types": None}, "layer_types"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"normalization_function": "layernorm"}, "normalization_function"),
        ("granitemoehybrid", {"mlp_bias": True}, "mlp_bias"),
        # Values that no model has.
        ("qwen2", {"num_hidden_layers": 10**12, "layer_types": None}, "num_hidden_layers"),
        ("granitemoe", {"num_local_experts": 10**12}, "num_local_experts"),
        ("granitemoe", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("granitemoe", {"residual_multiplier": None}, "residual_multiplier"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim"),
        ("llama", {"hidden_size": "96"}, "hidden_size"),
        ("llama", {"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"rope_parameters": {**YARN, "beta_fast": -1}}, "beta_fast"),
        ("phi3", {"rope_parameters": {**LONGROPE, "short_factor": [0.0] * 6}}, "short_factor"),
        ("phi3", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(raw, family, changes, named):
    with pytest.raises(QarlError, match=named):
        read_config(raw(family) | changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_any_key_gives_a_traceback(raw, family):
    config, refused = raw(family), 0
    for key in config:
        for value in (None, -1, "text", [3], {"a": 1}):
            try:
                read_config(config | {key: value})
            except QarlError:
                refused += 1
    assert refused > len(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_key_that_transformers_ignores_too_is_warned_of(raw, caplog, family):
    config = read_config(raw(family))
    assert not caplog.records
    assert read_config(raw(family) | {"mystery": 3}) == config
    assert "mystery" in caplog.text


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_either_name_of_a_key_is_known(raw, caplog, key):
    rest = {name: value for name, value in raw("qwen3_moe").items() if name not in ("num_experts", "num_local_experts")}
    assert read_config(rest | {key: 7}).layers[0].mlp.num_experts == 7
    assert not caplog.records


def test_a_key_that_transformers_acts_on_is_refused_unless_the_family_names_it(raw, monkeypatch):
    monkeypatch.setattr(qwen3_moe, "KEYS", qwen3_moe.KEYS - {"norm_topk_prob"})
    with pytest.raises(QarlError, match="norm_topk_prob"):
        read_config(raw("qwen3_moe"))


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "weights"),
    [(SMOLLM, 134_515_008), ("ibm-granite/granite-3.1-1b-a400m-instruct", 1_334_628_352), (GRANITE4, 352_379_904)],
)
def test_real_configs_load_without_a_warning(caplog, name, weights):
    assert sum(map(math.prod, ModelFolder(name).config.shapes.values())) == weights
    assert not [record for record in caplog.records if record.name.startswith("qarl")]


@pytest.mark.real_model
@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE4, marks=pytest.mark.slow)])
def test_a_real_model_is_exact_and_close_to_transformers_in_fp32(name):
    policy = qarl.load(name, scheme="bf16")
    rollouts = policy.generate(["Why is the sky blue?", "What is 17 * 23?"], samples=1, max_new_tokens=40)
    assert all(torch.equal(policy.logprobs(each.prompt_ids, each.token_ids), each.logprobs) for each in rollouts)
    del policy
    oracle = AutoModelForCausalLM.from_pretrained(ModelFolder(name).path, dtype=torch.float32)
    with torch.no_grad():
        gaps = [each.logprobs - transformers_logprobs(oracle, each.prompt_ids, each.token_ids) for each in rollouts]
    gap = torch.cat(gaps).abs()
    print(f"mean gap {gap.mean():.4f} over {len(gap)} tokens")
    assert gap.mean() < 0.06
