"""A tiny random model that calls tools: each of a few of its tokens is a whole call, and a few others end its turn."""

import json

import tiny

TEMPLATE = """\
{%- if tools %}<|start|>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|endoftext|>
{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{% if m.role == "tool" %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|endoftext|>
{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [call("double", n=n) for n in range(48)]
BAD_CALLS = [call("absent"), call("double", m=1), "<tool_call>{oops</tool_call>", "<tool_call>[1]</tool_call>"]


def save(folder, template=TEMPLATE, family="llama", **changes):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>"]})
    tokenizer.add_tokens(["<tool_response>", "</tool_response>", *CALLS, *BAD_CALLS])
    tiny.make_model(family, vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
