"""The forms in which chat templates write turns and tool calls."""

import shutil

import pytest
import tiny

from qarl.data.conversations import whole_conversation
from qarl.data.prompts import PromptSettings
from qarl.data.turns import TurnEncoder
from qarl.episodes.chat import Chat
from qarl.episodes.tool_calls import MalformedCall
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder

END = "<|endoftext|>"
TYPES = {"code": "string", "times": "integer", "loud": "boolean", "paths": "array"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
SCHEMAS = [{"type": "function", "function": {"name": "run", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"code": "  if a < b:\n    print({'name': 1})\n", "times": 3, "loud": True, "paths": ["a", "b"]}
CALL = {"type": "function", "function": {"name": "run", "arguments": ARGUMENTS}}


def template(call, opening="", tools="{{ tools[0].function.name }}"):
    return (
        f"{{% if tools %}}{tools}{{% endif %}}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{END}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{opening}{{% endif %}}"
    )


_JSON_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
_TAGGED_CALL = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value | tojson if value is sequence and value is not string else value }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)
QWEN3 = template(_JSON_CALL)
QWEN3_5 = template(_TAGGED_CALL)
LLAMA3 = template('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }} }')
SMOLLM3 = template("", tools='Write <tool_call>{"name": ..., "arguments": ...}</tool_call>')
MISTRAL = template("{{ raise_exception('no id') if not c.id }}")


@pytest.fixture
def model_with(tiny_model, tmp_path):
    def model(source):
        shutil.copy(tiny_model() / "config.json", tmp_path)
        tokenizer = tiny.make_tokenizer(source)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|eom|>"]})
        tokenizer.save_pretrained(tmp_path)
        tiny.edit_json(tmp_path / "config.json", eos_token_id=[tiny.END, tiny.END + 1])
        return ModelFolder(tmp_path)

    return model


def chat_of(model):
    return Chat(model, PromptSettings(), SCHEMAS, now=None)


@pytest.mark.parametrize("source", [QWEN3, QWEN3_5, LLAMA3], ids=["qwen3", "qwen3.5", "llama3"])
def test_a_call_that_sft_teaches_is_read_back_with_its_types_and_whitespace(model_with, source):
    model = model_with(source)
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    [taught] = TurnEncoder(model, PromptSettings()).encode(whole_conversation("it", messages), 512)
    text, chat = model.tokenizer.decode(taught.token_ids[:-1]), chat_of(model)
    assert chat.parse(text) == messages[-1]
    assert text.startswith(chat.calls.openings)
    with pytest.raises(MalformedCall):
        chat.parse(text[: text.index("times")])


def test_function_tags_are_read_after_thinking_and_text_and_more_than_once(model_with):
    chat = chat_of(model_with(template(_TAGGED_CALL, opening="<think>\n")))
    call = "<tool_call>\n<function=run>\n<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"
    message = chat.parse(f"Try {call}</think>\n\nSo.\n\n{call}\n<tool_call><function=stop></function></tool_call>")
    assert (message["reasoning_content"], message["content"]) == (f"Try {call}", "So.")
    assert [each["function"] for each in message["tool_calls"]] == [
        {"name": "run", "arguments": {"times": 2}},
        {"name": "stop", "arguments": {}},
    ]
    for inside in ("", '{"name": "run"}', "<function=run><parameter=times>2", "<function=></function>"):
        with pytest.raises(MalformedCall, match="no whole <function"):
            chat.parse(f"</think><tool_call>{inside}</tool_call>")


def test_bare_json_is_a_call_only_if_it_is_the_whole_turn_and_has_a_calls_keys(model_with):
    model = model_with(LLAMA3)
    chat, call = chat_of(model), '{"name": "run", "parameters": {"times": "2"}}'
    for text in (f"\n{call}\n", f"<|python_tag|>{call}", call.replace('"name"', '"type": "function", "name"')):
        assert chat.parse(text)["tool_calls"][0]["function"] == {"name": "run", "arguments": {"times": 2}}
    for text in ('{"name": "Ada"}', f"One could write {call}", "{1, 2}"):
        assert chat.parse(text) == {"role": "assistant", "content": text}
    after_call = chat.encode_observations([{"role": "tool", "content": "ok"}], last_sampled=tiny.END + 1)
    assert model.tokenizer.decode(after_call) == f"[tool]ok{END}[assistant]"


def test_a_template_that_only_describes_calls_is_taken_at_its_word(model_with):
    message = chat_of(model_with(SMOLLM3)).parse('<tool_call>{"name": "run", "arguments": {}}</tool_call>')
    assert message["tool_calls"][0]["function"]["name"] == "run"


@pytest.mark.parametrize("source", [MISTRAL, template(""), template("{{ c.function.name }}()")])
def test_other_forms_of_calls_are_refused(model_with, source):
    with pytest.raises(QarlError, match=r"tool calls .* cannot be read"):
        chat_of(model_with(source))
