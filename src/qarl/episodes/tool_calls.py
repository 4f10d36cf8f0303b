"""Reading the tool calls in an assistant's turn, in the form that the model's chat template writes them.

transformers does the parsing, by a response template: the tokenizer's own, or one of those below.
"""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from qarl.data.chat_template import THINK_TAGS, ChatTemplate
from qarl.data.rows import make_row
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.records import Message

_THINK, _END_THINK = THINK_TAGS
_QUESTION = {"role": "user", "content": "QARL_QUESTION"}


class MalformedCall(Exception):
    """The model wrote a tool call that cannot be read."""


@dataclass(frozen=True)
class _CallFormat:
    field: dict[str, Any]
    """The `tool_calls` field of a response template."""
    openings: tuple[str, ...] = ("<tool_call>",)
    complaint: str = "The tool call is not valid JSON."


# Qwen2.5, Qwen3, Granite 4 and SmolLM3: <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
_JSON_IN_TAGS = _CallFormat(
    {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    }
)
# Qwen3.5: <tool_call><function=f><parameter=x>1</parameter></function></tool_call>, with a line for each part.
_FUNCTION_TAGS = _CallFormat(
    {
        # A function that is missing or never closed gets no name, and so the call fails to parse.
        "open_pattern": r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>(?=.*?</function>))?",
        "close": "</tool_call>",
        "content": "xml-inline",
        # Only the line breaks next to the tags go, since a value may be indented code.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
    complaint="The tool call has no whole <function=...></function> block.",
)
# Llama 3: the whole turn is {"name": "f", "parameters": {"x": 1}}. JSON without those keys is an answer.
_BARE_JSON = _CallFormat(
    {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{[^{]*"name"[^{]*"parameters")',
        "content": "json",
        "transform": {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
    },
    openings=("{", "<|python_tag|>"),
)


class ToolCallParser:
    """Making one refuses a chat template that shows no tools, or whose calls cannot be read."""

    def __init__(self, folder: ModelFolder, template: ChatTemplate, tool_schemas: list[dict[str, Any]]) -> None:
        """`template` has the schemas as its variable `tools`."""
        self._folder = folder
        self._tool_schemas = tool_schemas
        # qarl allows older versions, since verl pins one.
        if "tools" not in inspect.signature(folder.tokenizer.parse_response).parameters:
            raise QarlError("this transformers is too old to read tool calls. Run: pip install 'transformers>=5.18'")
        self._prompt = template.render([_QUESTION])
        if self._prompt == template.without_tools().render([_QUESTION]):
            raise QarlError(
                f"the chat template of {folder.name} has no tools. Use a model that calls tools, such as "
                "ibm-granite/granite-4.0-350m or Qwen/Qwen3-0.6B, or a text environment with `step`."
            )
        # The parser reads on from the end of the assistant's header, since a template may open the turn with <think>.
        self._header = self._prompt.rpartition(_QUESTION["content"])[2].partition(_THINK)[0]
        self._own_template = getattr(folder.tokenizer, "response_template", None)
        function = {"name": tool_schemas[0]["function"]["name"], "arguments": {"qarl_argument": "value"}}
        turn = self._write_turn(template, function)
        # SmolLM3's template writes no calls, but tells the model how to.
        has_instructions = "<tool_call>" in self._prompt and '"arguments"' in self._prompt
        self.calls_are_content = "qarl_argument" not in turn and has_instructions
        """If so, the template shows an earlier call only if it is in its message's text."""
        self._format = self._find_format(call_as_text(function) if self.calls_are_content else turn, function)

    @property
    def openings(self) -> tuple[str, ...]:
        """A call starts with one of these. The empty text stands for a start that is not known."""
        if not self._own_template:
            return self._format.openings
        opening = self._own_template["fields"]["tool_calls"].get("open", "")
        return (opening,) if isinstance(opening, str) else tuple(opening)

    def parse(self, text: str) -> Message:
        """A turn's raw text as the assistant's message, with any `reasoning_content` and `tool_calls`."""
        return self._parse(text, self._format, self._prompt)

    def _find_format(self, turn: str, function: dict[str, Any]) -> _CallFormat:
        """The first that reads `turn` as a call of `function`."""
        for call_format in (_JSON_IN_TAGS, _FUNCTION_TAGS, _BARE_JSON):
            try:
                calls = self._parse(turn, call_format, prompt="").get("tool_calls")
            except MalformedCall:
                continue
            if calls and calls[0]["function"] == function:
                return call_format
        raise QarlError(
            f"the tool calls of {self._folder.name} cannot be read: they are not in the form of Qwen's or Llama 3's. "
            "Give its tokenizer_config.json a `response_template`, or use another model."
        )

    def _write_turn(self, template: ChatTemplate, function: dict[str, Any]) -> str:
        """A turn with one call, up to its end token, as the model would sample it. Empty if the template refuses."""
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        try:
            conversation = template.render_finished([_QUESTION, reply])
        except QarlError:
            return ""
        turn = conversation.rpartition(_QUESTION["content"])[2].removeprefix(self._header)
        for token in self._folder.end_tokens:
            if name := self._folder.tokenizer.decode([token]):
                turn = turn.partition(name)[0]
        return turn

    def _parse(self, text: str, call_format: _CallFormat, prompt: str) -> Message:
        response_template = self._own_template or {
            "start_anchor": _QUESTION["content"] + self._header,
            "fields": {
                "reasoning_content": {"open": _THINK, "close": _END_THINK, "content": "text"},
                "tool_calls": call_format.field | {"repeats": True},
                "content": {"content": "text", "repeats": True, "join": ""},
            },
        }
        tokenizer = self._folder.tokenizer
        try:
            parsed = tokenizer.parse_response(text, response_template, prefix=prompt, tools=self._tool_schemas)
            # A row's limit on nesting keeps the call fit to be sent to its process and logged.
            parsed = make_row("the call", encodable(parsed)).values
        except (QarlError, ValueError, TypeError, KeyError, RecursionError):
            raise MalformedCall(call_format.complaint) from None
        for call in parsed.get("tool_calls", []):
            function = call["function"]
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise MalformedCall("The tool call has no name.")
            if not isinstance(function.setdefault("arguments", {}), dict):
                raise MalformedCall("The tool call's arguments are not a JSON object.")
        return {"role": "assistant", "content": ""} | parsed


def call_as_text(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


def encodable(value: Any) -> Any:
    """JSON data with "?" for each lone surrogate, which no tokenizer or file takes."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
