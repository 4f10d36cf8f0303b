"""An episode's conversation as tokens: its prompt, the tool calls in a turn, and what follows the turn.

Sampled tokens are never decoded and tokenized again, since templates rewrite history. An observation's tokens are
what the template writes after a stand-in for the assistant's turn.
"""

import inspect
import json
from datetime import datetime
from typing import Any

from qarl.data.chat_template import ChatTemplate
from qarl.data.control_tokens import ControlTokens, tokenize
from qarl.data.messages import question_of
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.data.rows import make_row
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.records import Message

_QUESTION = {"role": "user", "content": "QARL_QUESTION"}
_REPLY = "QARL_REPLY"
_OBSERVATION = "QARL_OBSERVATION"

# For transformers' parser, if the tokenizer has no `response_template`. Qwen and Granite write calls in this form.
_JSON_IN_TAGS = {
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text", "repeats": True, "join": ""},
    },
}


class MalformedCall(Exception):
    """The model wrote a tool call that cannot be read."""


class Chat:
    """Making one refuses a chat template that cannot hold such a conversation."""

    def __init__(
        self, folder: ModelFolder, settings: PromptSettings, tool_schemas: list[dict[str, Any]], now: datetime | None
    ) -> None:
        if tool_schemas:
            variables = settings.chat_template_args | {"tools": tool_schemas}
            settings = settings.model_copy(update={"chat_template_args": variables})
        self.settings = settings
        self._model_name = folder.name
        self._tokenizer = folder.tokenizer
        self._tool_schemas = tool_schemas
        self._now = now
        self._template = ChatTemplate(folder.tokenizer, settings.chat_template_args, now)
        # Not only special tokens: an observation must not end itself with </tool_response> either.
        added_tokens = [token.content for token in folder.tokenizer.added_tokens_decoder.values()]
        self._added_tokens = ControlTokens(name for name in added_tokens if not name.isspace())

        if self._template.source is None:
            raise QarlError(f"{folder.name} has no chat template, which episodes need. Use an instruct model.")
        # The parser reads on from a prompt's anchor, since a template may open the turn with <think>.
        self._stand_in_prompt = self._template.render([_QUESTION])
        opening = self._stand_in_prompt.rpartition(_QUESTION["content"])[2]
        anchor = _QUESTION["content"] + opening.partition("<think>")[0]
        own_format = getattr(folder.tokenizer, "response_template", None)
        self._response_template = own_format or _JSON_IN_TAGS | {"start_anchor": anchor}
        if tool_schemas:
            self._check_tools()
        observation = {"role": "tool" if tool_schemas else "user", "name": "f", "content": _OBSERVATION}
        if _OBSERVATION not in self._after_reply([observation]):
            raise QarlError(
                f"the chat template of {folder.name} does not write each message after the one before it, "
                "so an episode's turns cannot be joined. Use another model."
            )

    def encode_prompt(self, messages: list[Message], is_from_data: bool) -> list[int]:
        """The first turn's prompt, with the tools in it."""
        # A whole templated prompt is used as it is, so the tools would be missing, and added text would not stay text.
        if self._template.wrote(question_of(messages)) and (self._tool_schemas or not is_from_data):
            raise QarlError("the prompt already holds a chat template. Give the plain question or its messages.")
        return encode_prompt(_encodable(messages), self._tokenizer, self.settings, now=self._now)

    def encode_observations(self, messages: list[Message], last_sampled: int) -> list[int]:
        """The tokens between two turns. They close the first, unless the model has."""
        text = self._after_reply(self._added_tokens.escape(_encodable(messages)))
        [ids] = tokenize(self._tokenizer, [text])
        is_closed = ids[:1] == [last_sampled] and last_sampled in self._tokenizer.added_tokens_decoder
        return ids[1:] if is_closed else ids

    def parse(self, text: str) -> Message:
        """A turn as the assistant's message, with any `tool_calls`."""
        if not self._tool_schemas:
            return {"role": "assistant", "content": text}
        return self._parse(text, self._stand_in_prompt)

    def _parse(self, text: str, prompt: str) -> Message:
        try:
            parsed = self._tokenizer.parse_response(
                text, self._response_template, prefix=prompt, tools=self._tool_schemas
            )
            # A row's limit on nesting keeps the call fit to be sent to its process and logged.
            parsed = make_row("the call", _encodable(parsed)).values
        except (QarlError, ValueError, TypeError, KeyError, RecursionError):
            raise MalformedCall("The tool call is not valid JSON.") from None
        for call in parsed.get("tool_calls", []):
            function = call["function"]
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise MalformedCall("The tool call has no name.")
            if not isinstance(function.setdefault("arguments", {}), dict):
                raise MalformedCall("The tool call's arguments are not a JSON object.")
        return {"role": "assistant", "content": ""} | parsed

    def _after_reply(self, observations: list[Message]) -> str:
        """What the template writes from the end of the assistant's text to the start of its next turn."""
        reply = {"role": "assistant", "content": _REPLY}
        text = self._template.render([_QUESTION, reply, *observations], opens_a_turn=True)
        return text.partition(_REPLY)[2]

    def _check_tools(self) -> None:
        """The template must show the tools, and the parser must read a call as the template writes it."""
        # qarl allows older versions, since verl pins one.
        if "tools" not in inspect.signature(self._tokenizer.parse_response).parameters:
            raise QarlError("this transformers is too old to read tool calls. Run: pip install 'transformers>=5.18'")
        name = self._tool_schemas[0]["function"]["name"]
        without_tools = ChatTemplate(self._tokenizer, self.settings.chat_template_args | {"tools": None}, self._now)
        if self._stand_in_prompt == without_tools.render([_QUESTION]):
            raise QarlError(
                f"the chat template of {self._model_name} has no tools. Use a model that calls tools, such as "
                "ibm-granite/granite-4.0-350m or Qwen/Qwen3-0.6B, or a text environment with `step`."
            )
        call = {"type": "function", "function": {"name": name, "arguments": {"x": "y"}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": name, "content": _OBSERVATION}
        written = self._template.render([_QUESTION, reply, result]).rpartition(_QUESTION["content"])[2]
        try:
            calls = self._parse(written.partition(_OBSERVATION)[0], prompt="").get("tool_calls")
        except MalformedCall:
            calls = None
        if not calls or calls[0]["function"] != call["function"]:
            raise QarlError(
                f"the tool calls of {self._model_name} cannot be read: they are not JSON inside <tool_call> tags. "
                "Give its tokenizer_config.json a `response_template`, or use another model."
            )


def _encodable(value: Any) -> Any:
    """JSON data with "?" for each lone surrogate, which no tokenizer or file takes."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
