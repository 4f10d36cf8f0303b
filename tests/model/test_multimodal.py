"""The text model of a multimodal checkpoint, against transformers' whole model."""

import functools
import json
import shutil
import warnings

import pytest
import tiny
import torch
import transformers
from backends import same_bits
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from training.runs import train
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import qarl
from qarl.errors import QarlError
from qarl.export.folder import export
from qarl.model.folder import ModelFolder
from qarl.model.multimodal import TEXT_MODELS
from qarl.model.saving import save_model

PROMPT, RESPONSE = tiny.random_ids(21), tiny.random_ids(30, seed=1)
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
VISION = {
    "gemma3": _VISION | {"image_size": 32, "patch_size": 2},
    "mistral3": _VISION | {"model_type": "pixtral", "image_size": 28, "patch_size": 14},
    "qwen3_5": _QWEN_VISION | {"num_position_embeddings": 4, "patch_size": 2},
    "qwen3_5_moe": _QWEN_VISION | {"num_position_embeddings": 4, "patch_size": 2},
}


def make_whole(kind):
    """A multimodal model around the tiny text model of its family."""
    text = tiny.make_model(TEXT_MODELS[kind].model_type)
    tied = text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config, vision_config=VISION[kind], tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole.eval()


@pytest.fixture(scope="module")
def whole_model(tmp_path_factory):
    """Gives the folder of one. `original` is the layout of the hub, and not that of transformers' memory."""

    @functools.cache
    def folder(kind="gemma3", original=True):
        out = tmp_path_factory.mktemp(kind)
        make_whole(kind).save_pretrained(out, save_original_format=original)
        tiny.make_tokenizer().save_pretrained(out)
        return out

    return folder


def logprobs(model):
    with torch.no_grad():
        return tiny.transformers_logprobs(model, PROMPT, RESPONSE)


def assert_same_weights(ours, theirs):
    assert ours.config == theirs.config
    for name in ours.config.shapes:
        torch.testing.assert_close(ours.value(name), theirs.value(name))


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_the_weights_are_those_of_the_text_model_alone(whole_model, tiny_model, caplog, kind, original):
    alone = ModelFolder(tiny_model(TEXT_MODELS[kind].model_type))
    assert_same_weights(ModelFolder(whole_model(kind, original)), alone)
    assert not [record for record in caplog.records if record.name.startswith("qarl") and record.levelname != "INFO"]


def test_the_two_layouts_have_different_prefixes(whole_model):
    old, new = (load_file(whole_model("gemma3", original) / "model.safetensors") for original in (True, False))
    assert "language_model.model.norm.weight" in old and "model.language_model.norm.weight" in new


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_what_we_save_is_a_text_model_that_computes_what_the_whole_does(whole_model, tmp_path, kind):
    source = ModelFolder(whole_model(kind))
    save_model(tmp_path, source, source.value, torch.float32)
    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert saved.config.architectures == [type(saved).__name__]
    torch.testing.assert_close(logprobs(saved), logprobs(make_whole(kind)), atol=1e-4, rtol=0)

    read_back = ModelFolder(tmp_path)
    assert_same_weights(read_back, source)
    assert type(read_back.tokenizer) is type(source.tokenizer)
    assert read_back.end_tokens == source.end_tokens


@pytest.mark.parametrize("kind", ["gemma3", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(VISION)[1:])])
def test_our_adapter_attaches_to_the_whole_model(whole_model, tmp_path, kind):
    run = train(whole_model(kind), tmp_path / "run", lora_rank=2, lr=0.01, calibration="none")
    export(str(run.path), tmp_path / "adapter", "peft", {})
    expected = logprobs(AutoModelForCausalLM.from_pretrained(run.path / "model"))
    assert (expected - logprobs(make_whole(kind))).abs().max() > 0.01

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        adapted = [PeftModel.from_pretrained(make_whole(kind), tmp_path / "adapter")]
        if kind == "gemma3":  # As a causal LM, transformers loads only Qwen3.5's text model, and refuses Mistral 3.
            adapted.append(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    for model in adapted:
        torch.testing.assert_close(logprobs(model), expected, atol=1e-4, rtol=0)
    assert_same_weights(ModelFolder(tmp_path / "adapter"), ModelFolder(run.path))


def test_an_adapter_of_the_whole_model_is_merged_as_peft_merges_it(whole_model, tmp_path):
    torch.manual_seed(0)
    ranks = {r"^model\.language_model\.layers\.1\.self_attn\.q_proj": 5}
    config = LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"], rank_pattern=ranks)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(whole_model()), config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("vision_tower" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_weights(ModelFolder(tmp_path / "adapter"), ModelFolder(tmp_path / "merged"))


@pytest.fixture
def folder(whole_model, tmp_path):
    return shutil.copytree(whole_model(), tmp_path / "model")


def test_shards_of_other_parts_are_not_needed(whole_model, folder):
    (folder / "model.safetensors").rename(folder / "text.safetensors")
    weight_map = dict.fromkeys(load_file(folder / "text.safetensors"), "text.safetensors")
    weight_map |= dict.fromkeys(["mtp.fc.weight", "model.visual.merger.norm.weight"], "absent.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert same_bits(*(qarl.load(each, "bf16").logprobs(PROMPT, RESPONSE) for each in (folder, whole_model())))


@pytest.mark.parametrize("name", ["audio_tower.weight", "model.norm.weight", "model.language_model.norm.weight"])
def test_a_tensor_of_no_known_part_or_under_a_second_name_is_refused(folder, name):
    save_file(load_file(folder / "model.safetensors") | {name: torch.ones(96)}, folder / "model.safetensors")
    with pytest.raises(QarlError, match="no use for"):
        qarl.load(folder, "bf16")


def test_the_end_tokens_of_both_configs_and_the_processors_template_are_kept(folder, tmp_path):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_json(folder / "config.json", eos_token_id=[3, 4], text_config=text | {"eos_token_id": 5})
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    source = ModelFolder(folder)
    save_model(tmp_path / "saved", source, source.value, torch.float32)
    for opened in (source, ModelFolder(tmp_path / "saved")):
        assert opened.end_tokens == {3, 4, 5, tiny.END}
        assert opened.tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("outer", "inner", "named"),
    [
        ({"text_config": None}, {}, "text_config"),
        ({"architectures": ["Gemma3ForSequenceClassification"]}, {}, "architectures"),
        ({"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quant_method"),
        ({}, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({}, {"model_type": "gemma3n_text"}, "gemma3n_text"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_at_either_level(folder, outer, inner, named):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_json(folder / "config.json", **{"text_config": text | inner} | outer)
    with pytest.raises(QarlError, match=named):
        ModelFolder(folder)


def test_an_option_outside_text_config_is_warned_of(folder, caplog):
    tiny.edit_json(folder / "config.json", rope_scaling={"rope_type": "yarn", "factor": 4.0})
    ModelFolder(folder)
    assert "outside text_config" in caplog.text and "rope_scaling" in caplog.text


def test_no_value_of_any_outer_key_gives_a_traceback(folder):
    config, refused = json.loads((folder / "config.json").read_text()), 0
    for key in [*config, "eos_token_id"]:
        for value in (None, -1, "text", [3], {"a": 1}):
            (folder / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                ModelFolder(folder)
            except QarlError:
                refused += 1
    assert refused > len(config)
