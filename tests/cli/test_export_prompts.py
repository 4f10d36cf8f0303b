"""An export is prompted as its run was, and its card says how."""

import json
import shutil

import pytest
import tiny
from markdown_it import MarkdownIt

import qarl
from qarl.cli import main
from qarl.errors import QarlError
from qarl.model import hub

PROMPTS = {
    "system_prompt": "Be é.\n```\n<script>alert(1)</script>\n`````\n# [x](y)",
    "prompt_template": "Q: {prompt} {A}",
    "chat_template_args": {"enable_thinking": False},
}


def export(model, out, *flags):
    assert main(["export", str(model), "--out", str(out), *flags]) == 0
    return out


def prompt_of(model, **settings):
    [rollout] = qarl.load(model, **settings).generate(["why"], samples=1, max_new_tokens=1)
    return tiny.make_tokenizer().decode(rollout.prompt_ids)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    return qarl.Learner(tiny_model(), lora_rank=2, **PROMPTS).save(tmp_path_factory.mktemp("trained") / "learner")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return export(trained, tmp_path_factory.mktemp("exported"))


@pytest.mark.parametrize("format", ["hf", "compressed-tensors", "peft"])
def test_the_card_gives_each_prompt_setting_as_text(trained, tmp_path, format):
    card = (export(trained, tmp_path, "--format", format) / "README.md").read_text(encoding="utf-8")
    blocks = [token.content[:-1] for token in MarkdownIt().parse(card) if token.type == "fence"]
    assert blocks == [PROMPTS["system_prompt"], PROMPTS["prompt_template"], '{"enable_thinking": false}']
    assert "<script>" not in MarkdownIt().render(card)


def test_an_export_is_prompted_as_it_was_trained_wherever_it_goes(exported, tmp_path, monkeypatch):
    expected = f"s:{PROMPTS['system_prompt']}\nu:Q: why {{A}}\na:"
    assert prompt_of(exported) == expected
    assert prompt_of(export(exported, tmp_path / "again")) == expected
    assert prompt_of(exported, system_prompt=None) == "u:Q: why {A}\na:"
    monkeypatch.setattr(hub, "download", lambda *_: exported)
    assert prompt_of("org/model") == expected


@pytest.mark.parametrize("command", [["eval", "--data", "arithmetic"], ["mismatch", "--scheme", "bf16"]])
def test_the_commands_use_an_exports_prompts(exported, monkeypatch, command):
    systems = []
    tokenizer = type(tiny.make_tokenizer())
    apply = tokenizer.apply_chat_template

    def spy(self, messages, *arguments, **keywords):
        systems.append(json.dumps(PROMPTS["system_prompt"]) in json.dumps(messages))
        return apply(self, messages, *arguments, **keywords)

    monkeypatch.setattr(tokenizer, "apply_chat_template", spy)
    name, *flags = command
    assert main([name, str(exported), *flags, "--max-problems", "1", "--max-new-tokens", "1"]) == 0
    assert any(systems)


def test_only_prompt_settings_are_taken_from_the_file(exported, tmp_path, capsys):
    folder = shutil.copytree(exported, tmp_path / "model")
    (tmp_path / "reward.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    others = {"reward": [f"{tmp_path}/reward.py:f"], "scheme": "no such", "max_prompt_tokens": 1, "eval_data": ["x"]}
    tiny.edit_json(folder / "qarl_prompts.json", **others)
    assert main(["eval", str(folder), "--data", "arithmetic", "--max-problems", "1", "--max-new-tokens", "1"]) == 0
    assert not (tmp_path / "ran").exists()

    (folder / "qarl_prompts.json").write_text("[")
    with pytest.raises(QarlError, match=r"qarl_prompts\.json"):
        qarl.load(folder)


def test_an_export_without_prompt_settings_has_no_card(tiny_model, tmp_path):
    saved = qarl.Learner(tiny_model()).save(tmp_path / "learner")
    assert not {"README.md", "qarl_prompts.json"} & {path.name for path in export(saved, tmp_path / "out").iterdir()}


def test_an_adapter_names_its_hub_base_and_the_commit_apart(tiny_model, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny_model(), tmp_path / ("c" * 40))
    monkeypatch.setattr(hub, "download", lambda *_: snapshot)
    saved = qarl.Learner("org/model@v2", lora_rank=2).save(tmp_path / "learner")
    config = json.loads((export(saved, tmp_path / "out", "--format", "peft") / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", snapshot.name)
