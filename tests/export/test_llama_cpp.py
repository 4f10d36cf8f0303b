"""llama.cpp runs an export as we run the policy. All but the refusals skip unless `llama-server` is on the PATH."""

import shutil

import pytest
import regex
import tiny
import torch
from cli.test_export import export
from export import vocabularies
from export.test_gguf import FOUR_LAYERS, LINEAR, SIX_LAYERS, YARN
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import qarl
from experiments import llama_server
from qarl.cli import main
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.export.gguf.architectures import ARCHITECTURES
from qarl.model.folder import ModelFolder

needs_llama_cpp = pytest.mark.skipif(not llama_server.PROGRAM, reason="llama-server is not on the PATH")

# The first 94 tokens of the tiny models are whole characters.
PROMPT, RESPONSE = tiny.random_ids(120), [id % 94 for id in tiny.random_ids(24, seed=1)]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": vocabularies.TEXTS[0]}]
_QWEN3_5 = FOUR_LAYERS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
# The tiny models have some sizes that no published model has, and that llama.cpp lacks.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "smollm3": FOUR_LAYERS | {"no_rope_layers": None, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "gemma3_text": SIX_LAYERS | {"query_pre_attn_scalar": 32},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}


def serving(model, tmp_path, scheme="bf16"):
    return llama_server.serving(export(model, tmp_path / "out", "gguf", "--scheme", scheme) / "model.gguf")


def mean_gap(tmp_path, family, scheme, **changes):
    model = tiny.save(tmp_path / "model", family, **AS_PUBLISHED.get(family, {}) | changes)
    with serving(model, tmp_path, scheme) as server:
        theirs = server.score(PROMPT, RESPONSE).logprobs
    return (theirs - qarl.load(model, scheme, kv_cache="bf16").logprobs(PROMPT, RESPONSE)).abs().mean()


@needs_llama_cpp
@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize(
    ("scheme", "limit"),
    [("w4a16", 0.04), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("bf16", 0.02), ("w8a8", 0.06)])],
)
def test_llama_cpp_agrees_with_the_policy(tmp_path, family, scheme, limit):
    # llama.cpp rounds activations to 8 bits, and any rounding moves the tiny dense Qwen3.5 twice as far as the others.
    assert mean_gap(tmp_path, family, scheme) < limit * (1.5 if family == "qwen3_5_text" else 1)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
        ("granitemoe", {"attention_bias": True, "rope_parameters": tiny.FAMILIES["llama"]["rope_parameters"]}),
        ("qwen2", {"rope_parameters": YARN}),
        ("smollm3", {"rope_parameters": YARN}),
        ("olmo2", {"tie_word_embeddings": True}),
        ("qwen3_5_text", {"linear_num_value_heads": 6, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    ],
)
def test_llama_cpp_agrees_on_each_option(tmp_path, family, changes):
    assert mean_gap(tmp_path, family, "bf16", **changes) < 0.02


def with_tokenizer(tiny_model, tmp_path, tokenizer):
    without_tokenizer = shutil.ignore_patterns("tokenizer*", "chat_template*")
    base = tiny_model(vocab_size=vocabularies.VOCAB_SIZE, eos_token_id=None)
    model = shutil.copytree(base, tmp_path / "model", ignore=without_tokenizer)
    tokenizer.save_pretrained(model)
    return model


def assert_same_prompts(server, model, texts):
    tokenizer = ModelFolder(model).tokenizer
    for text in texts:
        assert server.tokenize(text, add_special=True) == tokenizer.encode(text), text
    assert server.encode_chat(MESSAGES) == encode_prompt(MESSAGES, tokenizer, PromptSettings.parse({}))


@needs_llama_cpp
@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_llama_cpp_tokenizes_and_writes_chats_as_we_do(tiny_model, tmp_path, kind):
    tokenizer = vocabularies.wrap(vocabularies.KINDS[kind](), roles_take_spaces=kind == "phi3")
    model = with_tokenizer(tiny_model, tmp_path, tokenizer)
    # Mistral's plain texts start with a space and its chats do not. llama.cpp cannot do both, and chats come first.
    start = "<|user|>" if kind == "mistral" else ""
    texts = [start + text for text in vocabularies.TEXTS + vocabularies.UNSEEN]
    if kind in ("mistral-nemo", "phi4-mini"):
        # llama.cpp's own version of these two patterns ends a word at a combining mark.
        texts = [regex.sub(r"\p{M}", "", text) for text in texts]
    with serving(model, tmp_path) as server:
        assert_same_prompts(server, model, texts)


@needs_llama_cpp
def test_a_chat_gets_no_bos_that_its_template_does_not_write(tiny_model, tmp_path):
    model = with_tokenizer(tiny_model, tmp_path, vocabularies.wrap(vocabularies.KINDS["llama3"](), tiny.TEMPLATE))
    with serving(model, tmp_path) as server:
        assert_same_prompts(server, model, [])


@needs_llama_cpp
def test_llama_cpp_stops_at_each_end_token_and_hides_only_special_ones(tiny_model, tmp_path):
    tokenizer = vocabularies.wrap(vocabularies.KINDS["qwen2"]())
    model = with_tokenizer(tiny_model, tmp_path, tokenizer)
    ends = ["<|user|>", "<|system|>"]
    tiny.edit_json(model / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(ends))
    expected = dict.fromkeys([*ends, "</s>"], ("eos", ""))
    expected |= {"<|assistant|>": ("limit", ""), "<think>": ("limit", "<think><think>"), ",": ("limit", ",,")}
    with serving(model, tmp_path) as server:
        for token, outcome in expected.items():
            answer = server.force([1, 2], tokenizer.convert_tokens_to_ids(token), n_predict=2)
            assert (answer["stop_type"], answer["content"]) == outcome, token


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.real_model
def test_llama_cpp_chats_as_a_real_policy_does(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    policy = qarl.load(name, "w4a16")
    [greedy] = policy.generate([question], 1, 32, temperature=0)
    with serving(name, tmp_path, "w4a16") as server:
        assert_same_prompts(server, name, vocabularies.TEXTS + vocabularies.UNSEEN)
        [choice] = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=32)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (greedy.text, "stop")
        sampled = policy.generate(["Why is the sky blue?"], 2, 32)
        gaps = [server.score(each.prompt_ids, each.token_ids).logprobs - each.logprobs for each in sampled]
    assert torch.cat(gaps).abs().mean() < 0.08


def _unigram():
    return Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.0)], unk_id=0))


@pytest.mark.parametrize(
    ("core", "message"),
    [
        (_unigram, "is not a plain BPE"),
        (lambda: vocabularies.byte_level(vocabularies.split(r"\w+")), "splits text in a way"),
        (lambda: vocabularies.byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), "splits text in a way"),
        (
            lambda: vocabularies.byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.Lowercase()),
            "splits text in a way",
        ),
        (lambda: vocabularies.sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace()), "splits text in a way"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_match_is_refused(tiny_model, tmp_path, capsys, core, message):
    model = with_tokenizer(tiny_model, tmp_path, vocabularies.wrap(core()))
    (model / "model.safetensors").unlink()
    assert main(["export", str(model), "--out", str(tmp_path / "out"), "--format", "gguf", "--scheme", "w8a8"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "takes_spaces"), [("phi3", True), ("phi4-mini", True), ("phi4-mini", False)])
def test_spaces_that_only_we_would_drop_get_a_warning(tiny_model, tmp_path, capsys, kind, takes_spaces):
    tokenizer = vocabularies.wrap(vocabularies.KINDS[kind](), roles_take_spaces=takes_spaces)
    model = with_tokenizer(tiny_model, tmp_path, tokenizer)
    assert main(["export", str(model), "--out", str(tmp_path / "out"), "--format", "gguf", "--scheme", "bf16"]) == 0
    assert ("drops the spaces" in capsys.readouterr().err) == (takes_spaces and kind != "phi3")
