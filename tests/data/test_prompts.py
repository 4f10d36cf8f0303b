import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from qarl.data.prompts import PromptSettings, encode_problems, encode_prompt
from qarl.errors import QarlError
from qarl.records import Problem

WORDS = ["<s>", "?", "system", "user", "assistant", "end", "quick", "a", "b", "c", "{}"]
TEMPLATE = (
    "<s> {% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant{% if enable_thinking is false %} quick{% endif %}{% endif %}"
)


def make_tokenizer(chat_template=None):
    """A word is a token, and the tokenizer adds a BOS of its own."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=chat_template)


def chat(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


@pytest.mark.parametrize(
    ("prompt", "settings", "templated", "plain"),
    [
        ("a", {}, "user a end assistant", "a"),
        (chat(system="b", user="a"), {}, "system b end user a end assistant", "b a"),
        ("a", {"system_prompt": "c"}, "system c end user a end assistant", "c a"),
        (chat(system="b", user="a"), {"system_prompt": "c"}, "system c end user a end assistant", "c a"),
        (chat(system="b", user="a"), {"system_prompt": ""}, "user a end assistant", "a"),
        (
            chat(system="b", user="a"),
            {"prompt_template": "{prompt} {}"},
            "system b end user a {} end assistant",
            "b a {}",
        ),
        (chat(user="a", assistant="b"), {}, "user a end assistant b", "a b"),
        ("a", {"chat_template_args": "enable_thinking=False"}, "user a end assistant quick", "a"),
        ("a", {"chat_template_args": '{"enable_thinking": false}'}, "user a end assistant quick", "a"),
    ],
)
def test_a_prompt_has_one_bos_and_is_plain_text_for_a_base_model(prompt, settings, templated, plain):
    for template, expected in ((TEMPLATE, templated), (None, plain)):
        ids = encode_prompt(prompt, make_tokenizer(template), PromptSettings.parse(settings))
        assert " ".join(WORDS[index] for index in ids) == f"<s> {expected}"


def test_many_problems_are_encoded_as_each_is_alone():
    tokenizer, settings = make_tokenizer(TEMPLATE), PromptSettings()
    problems = [Problem(chat(user="a", assistant="b") if n % 7 == 0 else "c " * (n % 5 + 1), "1") for n in range(600)]
    expected = [(problem, encode_prompt(problem.prompt, tokenizer, settings)) for problem in problems]
    assert encode_problems(problems, tokenizer, settings) == expected


@pytest.mark.parametrize(("setting", "limit", "remedy"), [(3, 99, "--max-prompt-tokens"), (99, 3, "--max-new-tokens")])
def test_prompts_beyond_the_limit_are_skipped_with_a_count_and_none_left_is_an_error(caplog, setting, limit, remedy):
    problems = [Problem("a " * words, "1") for words in (1, 2, 3, 4)]
    arguments = (make_tokenizer(), PromptSettings(max_prompt_tokens=setting), limit)
    assert [problem for problem, _ in encode_problems(problems, *arguments)] == problems[:2]
    assert "skipped 2 of 4" in caplog.text
    with pytest.raises(QarlError, match=f"every prompt is over 3 tokens.*{remedy}"):
        encode_problems(problems[2:], *arguments)


def test_a_templates_refusal_is_passed_on():
    with pytest.raises(QarlError, match="no tools"):
        encode_prompt(chat(tool="a"), make_tokenizer(TEMPLATE), PromptSettings())


@pytest.mark.parametrize(
    "settings",
    [
        {"prompt_template": "{question}"},
        *({"chat_template_args": text} for text in ("x", "{x", "tokenize=false", "x=null")),
    ],
)
def test_an_impossible_setting_is_refused_by_name(settings):
    with pytest.raises(QarlError, match=next(iter(settings)).replace("_", "-")):
        PromptSettings.parse(settings)


@pytest.mark.real_model
def test_a_real_tokenizer_gives_the_ids_of_its_own_chat_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = tokenizer.apply_chat_template(chat(user="What is 2 + 3?"), add_generation_prompt=True)["input_ids"]
    assert encode_prompt("What is 2 + 3?", tokenizer, PromptSettings()) == expected
