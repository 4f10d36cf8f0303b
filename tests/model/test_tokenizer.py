"""A tokenizer gives back the text that it was given, and is saved as it was found."""

import shutil

import pytest
import torch
import transformers
from tiny import END, TEMPLATE, edit_json
from tokenizers import Tokenizer, models

from qarl.model.folder import ModelFolder
from qarl.model.saving import save_model

TEXT = "Two  spaces, a line\nand é"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize("label", ["LlamaTokenizer", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_keeps_its_spaces_under_a_wrong_label(folder, monkeypatch, caplog, label):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=f"{label}Fast")
    # Some versions of transformers see through some labels. This is what the others do.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", getattr(transformers, label).from_pretrained)
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids

    opened = ModelFolder(folder)
    assert opened.tokenizer.encode(TEXT) == expected
    assert opened.tokenizer.decode(expected) == TEXT
    assert (opened.end_tokens, opened.tokenizer.chat_template) == ({END}, TEMPLATE)
    assert "may lose text" not in caplog.text


@pytest.mark.parametrize("core", [models.BPE({"1": 0, "2": 1}, []), models.WordLevel({"1": 0, "2": 1})])
def test_a_tokenizer_that_cannot_spell_plain_text_loads_with_a_warning(folder, caplog, core):
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(core)).save_pretrained(folder)
    assert ModelFolder(folder).tokenizer.encode("2") == [1]
    assert "may lose text" in caplog.text


def test_a_saved_model_has_the_tokenizers_own_files_and_no_others(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "special_tokens_map.json").write_text('{"eos_token":   "<|endoftext|>"}')
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ messages }}")

    def tokenizer_files(path):
        not_its = {"config.json", "generation_config.json", "model.safetensors"}
        files = [file for file in path.rglob("*") if file.is_file() and file.name not in not_its]
        return {file.relative_to(path): file.read_bytes() for file in files}

    expected = tokenizer_files(folder)
    (folder / "tokenization_custom.py").write_text("")
    source = ModelFolder(folder)
    weights = {name: source.value(name) for name in source.config.shapes}
    assert source.tokenizer
    shutil.rmtree(folder)
    save_model(tmp_path / "saved", source, weights.__getitem__, torch.bfloat16)
    assert tokenizer_files(tmp_path / "saved") == expected
