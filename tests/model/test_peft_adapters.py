"""A PEFT adapter as the model, against peft's own merge."""

import pytest
import tiny
import torch
from backends import same_bits
from peft import LoraConfig, get_peft_model
from training.runs import train
from transformers import AutoModelForCausalLM

import qarl
from qarl.errors import QarlError
from qarl.export.folder import export
from qarl.model.folder import ModelFolder

PROMPT, RESPONSE = tiny.random_ids(9), tiny.random_ids(30, seed=1)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def save_adapter(base, out, **config):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 2, "lora_alpha": 5, "init_lora_weights": False, "target_modules": ["q_proj"]} | config)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(out)
    return adapted


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", {"target_modules": ["v_proj", "down_proj", "lm_head"], "use_rslora": True, "lora_dropout": 0.1}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"k_proj": 3, r"layers\.1\..*": 5},
                "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1, "proj": 100},
            },
        ),
        ("granitemoehybrid", {"target_modules": "all-linear", "layers_to_transform": None}),
        ("phi3", {"target_modules": "all-linear", "rank_pattern": {"qkv_proj": 3}}),
        ("qwen3_moe", {"target_parameters": [*EXPERTS, "mlp.gate.weight"], "rank_pattern": {"gate_up_proj": 3}}),
        ("granitemoe", {"target_parameters": EXPERTS[:1]}),
        ("granitemoe", {"target_parameters": EXPERTS[1:]}),
    ],
)
def test_the_weights_are_those_that_peft_merges(tiny_model, tmp_path, family, config):
    save_adapter(tiny_model(family), tmp_path / "adapter", **config).merge_and_unload().save_pretrained(tmp_path / "m")
    ours, theirs, base = map(ModelFolder, (tmp_path / "adapter", tmp_path / "m", tiny_model(family)))
    for name in ours.config.shapes:
        torch.testing.assert_close(ours.value(name), theirs.value(name))
    assert any(not torch.equal(ours.value(name), base.value(name)) for name in ours.config.shapes)


def test_an_adapter_trains_and_its_run_needs_neither_it_nor_its_base(tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path / "adapter")
    run = train(tmp_path / "adapter", tmp_path / "run", steps=1, lr=0.0, lora_rank=2)
    assert run.metrics[-1]["mismatch/max_abs"] == 0
    assert not (run.path / "model/adapter_config.json").exists()
    assert same_bits(*(qarl.load(model).logprobs(PROMPT, RESPONSE) for model in (run, tmp_path / "adapter")))
    with pytest.raises(QarlError, match="cannot stack"):
        export(str(run.path), tmp_path / "stacked", "peft", {})


def test_our_adapter_on_a_quantized_base_is_the_trained_policy(tiny_model, tmp_path):
    export(str(tiny_model()), tmp_path / "base", "compressed-tensors", {"scheme": "w4a16"})
    run = train(tmp_path / "base", tmp_path / "run", lora_rank=2, lr=0.01)
    export(str(run.path), tmp_path / "adapter", "peft", {})
    base, trained, adapted = (
        qarl.load(tmp_path / name).logprobs(PROMPT, RESPONSE) for name in ("base", "run", "adapter")
    )
    assert same_bits(adapted, trained) and not same_bits(adapted, base)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2]]),
        ("a_future_option", 1),
        ("rank_pattern", {"(": 2}),
        ("rank_pattern", {"q_proj": 4}),
        ("base_model_name_or_path", None),
        ("base_model_name_or_path", "./absent"),
        ("base_model_name_or_path", "."),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_its_key(tiny_model, tmp_path, monkeypatch, key, value):
    save_adapter(tiny_model(), tmp_path)
    monkeypatch.chdir(tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", **{key: value})
    with pytest.raises(QarlError, match=key):
        qarl.load(tmp_path, "bf16")


def test_no_tensor_is_ignored_and_no_pickle_is_opened(tiny_model, tmp_path):
    save_adapter(tiny_model("qwen2"), tmp_path, target_modules=["embed_tokens"])
    with pytest.raises(QarlError, match=r"holds .*embed_tokens"):
        qarl.load(tmp_path, "bf16")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(QarlError, match="pickled"):
        qarl.load(tmp_path, "bf16")
