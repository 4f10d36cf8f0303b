"""Model folders as people really save them, damaged ones, and the folders that we write."""

import json
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import END, FAMILIES, each_family_with, edit_json, make_model, make_tokenizer, random_ids
from transformers import AutoModelForCausalLM

import qarl
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.model import saving
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.sampling import Sampling

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def logprobs(folder):
    return qarl.load(folder).logprobs(random_ids(5), random_ids(9, seed=1))


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder, family="llama"):
    (folder / "model.safetensors").unlink()
    make_model(family).save_pretrained(folder, max_shard_size="50KB")
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
    ids=["tied weight twice", "tied weight as the head", "old RoPE buffer"],
)
def test_other_writers_files_give_the_same_bits(tiny_model, folder, change):
    rewrite(folder, change)
    assert torch.equal(logprobs(folder), logprobs(tiny_model()))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_shards_give_the_same_bits(tiny_model, folder, family):
    assert len(shard(folder, family)) > 5
    assert torch.equal(logprobs(folder), logprobs(tiny_model(family)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(95)}), rf"{NORM} of shape \(95,\).*\(96,\)"),
        (lambda tensors: tensors.update({NORM: torch.ones(96, dtype=torch.int8)}), "I8.*unquantized"),
        (lambda tensors: tensors.update({"v_head.weight": torch.ones(1)}), "v_head.weight.*no use"),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING] * 2}), "tie_word_embeddings"),
        (lambda tensors: tensors[NORM][7].fill_(torch.nan), f"{NORM}.*NaN"),
        (lambda tensors: tensors[EMBEDDING][200, 3].fill_(-torch.inf), f"{EMBEDDING}.*infinite"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(QarlError, match=message):
        qarl.load(folder)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "a Git LFS pointer": lambda path: path.write_text("version 1\noid sha256:00\nsize 12\n"),
    "other JSON": lambda path: path.write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_named(folder, name, damage):
    DAMAGE[damage](folder / name)
    with pytest.raises(QarlError, match=name.removesuffix(".json")):
        qarl.load(folder)


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_shard_is_named(folder, damage):
    DAMAGE[damage](path := shard(folder)[2])
    with pytest.raises(QarlError, match=f"{path.name}.*again"):
        qarl.load(folder)


@pytest.mark.parametrize("listing", [None, ["model.safetensors"]])
def test_a_damaged_index_is_named(folder, listing):
    shard(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map=listing)
    with pytest.raises(QarlError, match=r"index\.json"):
        qarl.load(folder)


def test_nothing_in_a_model_runs_as_code(folder, tmp_path):
    marker = tmp_path / "ran"

    class Touches:
        def __reduce__(self):
            return Path.touch, (marker,)

    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touches()))
    qarl.load(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(QarlError, match="pickled weights are never loaded"):
        qarl.load(folder)
    assert not marker.exists()


def test_an_adapter_beside_the_weights_is_not_ignored(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(QarlError, match="merge_and_unload"):
        qarl.load(folder)


@pytest.mark.parametrize(
    "name", ["model/config.json", "model/absent", "a b", "./absent", "~nobody-here/x", "x" * 999, ""]
)
def test_a_name_that_is_no_folder_is_refused(folder, monkeypatch, name):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(QarlError, match=r"is a file|no model folder"):
        qarl.load(name)


def test_every_files_end_tokens_count(folder):
    edit_json(folder / "config.json", eos_token_id=[3, 4])
    edit_json(folder / "generation_config.json", eos_token_id=[4, 9])
    assert ModelFolder(folder).end_tokens == {3, 4, 9, END}
    (folder / "generation_config.json").unlink()
    assert ModelFolder(folder).end_tokens == {3, 4, END}


def test_decoding_gives_the_text_as_it_was_written(folder):
    edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    opened, text = ModelFolder(folder), "x = 1 . 5 , is n't é"
    assert Detokenizer(opened).text([260, *opened.tokenizer.encode(text), END, 268], Sampling()) == text


def with_peak(function):
    """Its result, and how far the process's resident memory rose meanwhile. Mapped files count."""
    Path("/proc/self/clear_refs").write_text("5")
    before, result = psutil.Process().memory_info().rss, function()
    return result, 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - before


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="the peak is read from Linux's /proc")
def test_a_sharded_model_loads_without_a_second_copy(tiny_model, tmp_path):
    # Every model here is kept, so that none can reuse another's memory unseen.
    model = make_model("llama", hidden_size=384, intermediate_size=2048, num_hidden_layers=12)
    model.save_pretrained(tmp_path, max_shard_size="70MB")
    make_tokenizer().save_pretrained(tmp_path)
    size = 4 * model.num_parameters()
    qarl.load(tiny_model())  # Imports take memory too.

    _policy, peak = with_peak(lambda: qarl.load(tmp_path, scheme="w8a8", calibration="none"))
    assert peak < size / 4 + size / 4, "int8 codes, and less than half a shard"
    _masters, peak = with_peak(lambda: Masters(ModelFolder(tmp_path), select_kernels()))
    assert peak < 2 * size + size / 4, "masters and gradients, and less than half a shard"


@pytest.mark.parametrize(("family", "shard_bytes"), each_family_with([saving.SHARD_BYTES, 100_000]))
def test_transformers_loads_what_we_save(tiny_model, tmp_path, monkeypatch, family, shard_bytes):
    monkeypatch.setattr(saving, "SHARD_BYTES", shard_bytes)
    source = ModelFolder(tiny_model(family))
    saving.save_model(tmp_path, source, lambda name: source.value(name) * 1.001, torch.float32)

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    expected = {name: value * 1.001 for name, value in make_model(family).state_dict().items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    tied = FAMILIES[family].get("tie_word_embeddings", False)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert any(HEAD in load_file(path) for path in tmp_path.glob("*.safetensors")) != tied

    saved = ModelFolder(tmp_path)
    assert all(torch.equal(saved.value(name), source.value(name) * 1.001) for name in source.config.shapes)
    assert (saved.config, saved.end_tokens) == (source.config, source.end_tokens)
    assert saved.tokenizer.chat_template == make_tokenizer().chat_template
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
