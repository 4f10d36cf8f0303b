"""From a request's messages or prompts to token ids, within the model's context."""

import functools
import json
from typing import Any, NamedTuple

from qarl.data.chat_template import ChatTemplate
from qarl.data.control_tokens import ControlTokens, tokenize
from qarl.data.prompts import PromptSettings, render_prompt
from qarl.episodes.tool_calls import ToolCallParser, call_as_text
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.records import Message
from qarl.serve.bodies import ChatBody, ChatMessage
from qarl.serve.errors import ApiError

# Prose has about four. Beyond this many for each token of the context, a text is refused without being tokenized.
MOST_CHARACTERS_PER_TOKEN = 16


class _Chat(NamedTuple):
    """How a conversation with some tools is written and read."""

    template: ChatTemplate
    parser: ToolCallParser | None


class PromptEncoder:
    def __init__(self, folder: ModelFolder, settings: PromptSettings, max_length: int) -> None:
        self._folder = folder
        self._tokenizer = folder.tokenizer
        self._settings = settings
        self._max_length = max_length
        self._plain = ChatTemplate(self._tokenizer, settings.chat_template_args, now=None)
        self._chat_with = functools.lru_cache(maxsize=16)(self._make_chat)
        self._added_tokens = ControlTokens.all_added(self._tokenizer)
        # The first call may change the tokenizer's options, which would fail while another thread uses it.
        tokenize(self._tokenizer, [""])

    def encode_chat(self, body: ChatBody) -> tuple[list[int], ToolCallParser | None]:
        """The ids that `policy.generate` gives these messages, and a parser if the model may call tools."""
        tools = body.tools if body.tool_choice == "auto" else []
        tools_json = json.dumps(tools, ensure_ascii=False)
        messages = _as_template_messages(body.messages)
        self._check_size(len(tools_json) + len(json.dumps(messages, ensure_ascii=False)), "messages")

        template, parser = self._chat_with(tools_json)
        called = [call.function.name for message in body.messages for call in message.tool_calls]
        if called:
            # This refuses a template that knows no tools, and would drop the earlier calls without a word.
            stand_in = json.dumps([{"type": "function", "function": {"name": called[0], "parameters": {}}}])
            reader = parser or self._chat_with(stand_in).parser
            if reader and reader.calls_are_content:
                messages = [self._with_calls_as_content(message) for message in messages]
        # In a data set such a message is used as it is. From a client, it would choose its own control tokens.
        if len(messages) == 1 and template.wrote(messages[0]["content"]):
            raise ApiError("The message already holds a chat template. Send it to /v1/completions.", "messages")
        messages = [self._added_tokens.escape(each) if each["role"] == "tool" else each for each in messages]
        try:
            [ids] = tokenize(self._tokenizer, [render_prompt(messages, template, self._settings)])
        except QarlError as error:
            raise ApiError(str(error), "messages") from None
        return self._checked(ids, "messages"), parser

    def encode_text(self, prompt: str | list[int]) -> list[int]:
        """No template is applied, so the client writes any control tokens itself."""
        if not isinstance(prompt, str):
            return self._checked(prompt, "prompt")
        self._check_size(len(prompt), "prompt")
        bos = self._tokenizer.bos_token
        has_bos = bool(bos) and prompt.startswith(bos)
        ids = self._tokenizer(prompt, add_special_tokens=not has_bos, verbose=False)["input_ids"]
        return self._checked(ids, "prompt")

    def _make_chat(self, tools_json: str) -> _Chat:
        tools = self._plain.control_tokens.escape(json.loads(tools_json))
        if not tools:
            return _Chat(self._plain, None)
        variables = self._settings.chat_template_args | {"tools": tools}
        try:
            template = ChatTemplate(self._tokenizer, variables, now=None)
            return _Chat(template, ToolCallParser(self._folder, template, tools))
        except QarlError as error:
            raise ApiError(str(error), "tools", "unsupported_parameter") from None

    def _with_calls_as_content(self, message: Message) -> Message:
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [self._added_tokens.escape(function) for function in functions]
        return message | {"content": "\n".join(filter(None, [message["content"], *map(call_as_text, calls)]))}

    def _check_size(self, num_characters: int, param: str) -> None:
        limit = MOST_CHARACTERS_PER_TOKEN * self._max_length
        if num_characters > limit:
            raise self._too_long(f"{num_characters} characters, and the limit is {limit}", param)

    def _checked(self, ids: list[int], param: str) -> list[int]:
        if len(ids) >= self._max_length:
            raise self._too_long(f"{len(ids)} tokens", param)
        try:
            self._folder.config.check_tokens(ids)
        except QarlError as error:
            raise ApiError(str(error), param) from None
        return ids

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"The prompt has {size}. This model's maximum context length is {self._max_length} tokens."
        return ApiError(message, param, "context_length_exceeded")


def _as_template_messages(messages: list[ChatMessage]) -> list[Message]:
    """As chat templates take them: content is one text, and a tool's result names its function."""
    called: dict[str | None, str] = {}
    result = []
    for message in messages:
        fields: dict[str, Any] = message.model_dump(exclude={"content"}, exclude_none=True)
        fields["content"] = "".join(part.text for part in message.content)
        if message.role == "developer":
            fields["role"] = "system"
        if not message.tool_calls:
            del fields["tool_calls"]
        for call in message.tool_calls:
            called[call.id] = call.function.name
        if message.role == "tool" and message.tool_call_id in called:
            fields.setdefault("name", called[message.tool_call_id])
        result.append(fields)
    return result
