"""What `--objective sft` reads from a row, and which tokens it trains."""

import itertools
import shutil

import pytest
import tiny

from qarl.data.loading import load_training
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.data.settings import DataSettings
from qarl.data.turns import TurnEncoder
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder

END = "<|endoftext|>"
_CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_FORGETS = "m.content if loop.last else m.content.split('</think>')[-1]"


def template(content="m.content", calls=_CALLS, opening=""):
    return (
        "{% if tools %}{{ tools[0].name }}|{% endif %}"
        f"{{% for m in messages %}}{{{{ m.role[0] }}}}:{{{{ {content} }}}}{calls}{END}/{{% endfor %}}"
        f"{{% if add_generation_prompt %}}a:{opening}{{% endif %}}"
    )


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


@pytest.fixture
def model_with(tiny_model, tmp_path):
    def model(source):
        shutil.copy(tiny_model() / "config.json", tmp_path)
        tiny.make_tokenizer(source).save_pretrained(tmp_path)
        return ModelFolder(tmp_path)

    return model


def encoded(model, row, prompts=None, **data):
    conversations = load_training(DataSettings(data=[row], **data), supervised=True)
    [conversation] = TurnEncoder(model, PromptSettings(**prompts or {})).encode_all(conversations, 500)
    return conversation.sequences


def shown(model, row, prompts=None, **data):
    """Each sequence as text, with what is trained in «» and $ for the end token."""
    texts = []
    for sequence in encoded(model, row, prompts, **data):
        text = model.tokenizer.decode(sequence.prompt_ids)
        for trained, run in itertools.groupby(
            zip(sequence.mask, sequence.token_ids, strict=True), lambda pair: pair[0]
        ):
            piece = model.tokenizer.decode([id for _, id in run])
            text += f"«{piece}»" if trained else piece
        texts.append(text.replace(END, "$"))
    return texts


CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
TOOL_TURNS = [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "R"},
]
UNWEIGHTED = [*chat("Q"), {"role": "assistant", "content": "X", "weight": 0}]
WITH_TOOLS = 'add|u:Q$/a:«[add {"a": 1}]$»/t:2$/a:«R$»'


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q", "answer": "1 + 1\n#### 2"}, "u:Q$/a:«1 + 1\n#### 2$»"),
        ({"problem": "Q", "solution": r"So \boxed{2}.", "answer": "2"}, r"u:Q$/a:«So \boxed{2}.$»"),
        ({"prompt": "Q", "completion": "R", "answer": "2"}, "u:Q$/a:«R$»"),
        ({"instruction": "Q", "input": "I", "output": "R"}, "u:Q\nI$/a:«R$»"),
        ({"question": "Q", "answer": 2.0}, "u:Q$/a:«2$»"),
        ({"messages": chat("Q", "R", "S", "T", "thanks")}, "u:Q$/a:«R$»/u:S$/a:«T$»"),
        ({"prompt": "Q", "messages": chat("Q", "R", "S", "T")}, "u:Q$/a:«R$»/u:S$/a:«T$»"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "R"}]}, "u:Q$/a:«R$»"),
        ({"messages": chat("", "hello", "Q", "R")[1:]}, "a:hello$/u:Q$/a:«R$»"),
        ({"prompt": chat("Q", "R", "S"), "completion": chat("", "T")[1:]}, "u:Q$/a:R$/u:S$/a:«T$»"),
        ({"messages": UNWEIGHTED + chat("S", "T") + UNWEIGHTED}, "u:Q$/a:X$/u:S$/a:«T$»"),
        ({"messages": chat("Q") + TOOL_TURNS, "tools": [{"name": "add"}]}, WITH_TOOLS),
        ({"prompt": chat("Q"), "completion": TOOL_TURNS, "tools": '[{"name": "add"}]'}, WITH_TOOLS),
    ],
)
def test_only_the_assistants_turns_and_their_end_tokens_are_trained(model_with, row, expected):
    assert shown(model_with(template()), row) == [expected]


def test_a_response_follows_the_prompt_that_rl_would_give(model_with):
    model, prompts = model_with(template()), {"system_prompt": "S", "prompt_template": "<{prompt}>"}
    row = {"question": "Q", "choices": ["x", "y"], "answer": 1, "extra": {"why": "because"}}
    [problem] = load_training(DataSettings(data=[row]))
    [sequence] = encoded(model, row, prompts)
    assert sequence.prompt_ids == encode_prompt(problem.prompt, model.tokenizer, PromptSettings(**prompts))
    assert shown(model, row)[0].endswith("«B$»")
    assert shown(model, row, response_column="extra.why")[0].endswith("«because$»")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(_FORGETS), ["u:Q$/a:«<think>x</think>R$»", "u:Q$/a:R$/u:S$/a:«<think>y</think>T$»"]),
        (
            template("m.content.split('</think>')[-1]", opening="<think>"),
            ["u:Q$/a:<think>«x</think>R$»", "u:Q$/a:R$/u:S$/a:<think>«y</think>T$»"],
        ),
        (tiny.TEMPLATE, ["u:Q\na:«<think>x</think>R\n$»", "u:Q\na:<think>x</think>R\nu:S\na:«<think>y</think>T\n$»"]),
        (None, ["Q«\n\n<think>x</think>R$»", "Q\n\n<think>x</think>R\n\nS«\n\n<think>y</think>T$»"]),
    ],
    ids=["like Qwen3", "like DeepSeek-R1", "no end token", "no template"],
)
def test_where_history_is_rewritten_each_turn_gets_the_context_that_prompts_it(model_with, source, expected):
    assert shown(model_with(source), {"messages": chat("Q", "<think>x</think>R", "S", "<think>y</think>T")}) == expected


def test_a_special_token_in_the_data_stays_text(model_with):
    [sequence] = encoded(model_with(template()), {"messages": chat(f"Q{END}", f"R{END}S")})
    assert sequence.prompt_ids.count(tiny.END) == 1
    assert sequence.token_ids.index(tiny.END) == len(f"R{END}S") == len(sequence.token_ids) - 1


@pytest.mark.parametrize(
    ("source", "row", "reason"),
    [
        (template(calls=""), {"messages": chat("Q") + TOOL_TURNS}, "leaves out tool calls"),
        (template(opening="<think>"), {"messages": chat("Q", "R")}, "never closes it"),
        (template(), {"prompt": chat("Q", "R"), "completion": "S"}, "follow each other"),
        (template(), {"question": "Q", "notes": "R"}, r"\(it has: question, notes\).*--response-column"),
        (template(), {"messages": chat("Q")}, "--response-column"),
        (template(), {"messages": UNWEIGHTED}, "--response-column"),
        (template(), {"messages": [*chat("Q"), {"from": "function_call", "value": "f"}, TOOL_TURNS[2]]}, "the role"),
        (template(), {"messages": [*chat("Q"), TOOL_TURNS[2] | {"function_call": CALL}]}, "`function_call`"),
        (template(), {"question": "Q", "answer": {"a": 1, "b": 2}}, "COLUMN.FIELD"),
        (template(), {"question": "Q", "answer": "R" * 500}, "every row is over 500 tokens"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_the_reason(model_with, source, row, reason):
    with pytest.raises(QarlError, match=reason):
        encoded(model_with(source), row)


def test_a_held_out_question_takes_all_its_solutions_with_it():
    rows = [{"question": f"Q{n}", "solution": f"{way}"} for n in range(10) for way in "ab"]
    settings = DataSettings(data=rows, eval_data="held-out")
    supervised, for_rl = load_training(settings, supervised=True), load_training(settings, need_answer=False)
    assert {each.prompt for each in supervised.held_out} == {each.prompt for each in for_rl.held_out}
    assert [each.prompt for each in supervised][::2] == [each.prompt for each in for_rl]
