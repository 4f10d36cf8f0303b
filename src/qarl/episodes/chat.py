"""An episode's conversation as tokens: its prompt, the tool calls in a turn, and what follows the turn.

Sampled tokens are never decoded and tokenized again, since templates rewrite history. An observation's tokens are
what the template writes after a stand-in for the assistant's turn.
"""

from datetime import datetime
from typing import Any

from qarl.data.chat_template import ChatTemplate
from qarl.data.control_tokens import ControlTokens, tokenize
from qarl.data.messages import question_of
from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.episodes.tool_calls import ToolCallParser, encodable
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.records import Message

_QUESTION = {"role": "user", "content": "QARL_QUESTION"}
_REPLY = "QARL_REPLY"
_OBSERVATION = "QARL_OBSERVATION"


class Chat:
    """Making one refuses a chat template that cannot hold such a conversation."""

    def __init__(
        self, folder: ModelFolder, settings: PromptSettings, tool_schemas: list[dict[str, Any]], now: datetime | None
    ) -> None:
        if tool_schemas:
            variables = settings.chat_template_args | {"tools": tool_schemas}
            settings = settings.model_copy(update={"chat_template_args": variables})
        self.settings = settings
        self._end_tokens = folder.end_tokens
        self._tokenizer = folder.tokenizer
        self._now = now
        self._template = ChatTemplate(folder.tokenizer, settings.chat_template_args, now)
        self._added_tokens = ControlTokens.all_added(folder.tokenizer)

        if self._template.source is None:
            raise QarlError(f"{folder.name} has no chat template, which episodes need. Use an instruct model.")
        self.calls = ToolCallParser(folder, self._template, tool_schemas) if tool_schemas else None
        observation = {"role": "tool" if tool_schemas else "user", "name": "f", "content": _OBSERVATION}
        if _OBSERVATION not in self._after_reply([observation]):
            raise QarlError(
                f"the chat template of {folder.name} does not write each message after the one before it, "
                "so an episode's turns cannot be joined. Use another model."
            )

    def encode_prompt(self, messages: list[Message], is_from_data: bool) -> list[int]:
        """The first turn's prompt, with the tools in it."""
        # A whole templated prompt is used as it is, so the tools would be missing, and added text would not stay text.
        if self._template.wrote(question_of(messages)) and (self.calls or not is_from_data):
            raise QarlError("the prompt already holds a chat template. Give the plain question or its messages.")
        return encode_prompt(encodable(messages), self._tokenizer, self.settings, now=self._now)

    def encode_observations(self, messages: list[Message], last_sampled: int) -> list[int]:
        """The tokens between two turns. They close the first, unless the model has."""
        text = self._after_reply(self.escape(messages))
        [ids] = tokenize(self._tokenizer, [text])
        is_closed = ids[:1] == [last_sampled] and last_sampled in self._tokenizer.added_tokens_decoder
        # Llama 3 ends a call with another end token than its template's.
        is_closed |= {*ids[:1], last_sampled} <= self._end_tokens
        return ids[1:] if is_closed else ids

    def escape(self, observations: list[Message]) -> list[Message]:
        """The messages with the names of all added tokens kept as text."""
        return self._added_tokens.escape(encodable(observations))

    def parse(self, text: str) -> Message:
        """A turn as the assistant's message, with any `tool_calls`."""
        return self.calls.parse(text) if self.calls else {"role": "assistant", "content": text}

    def _after_reply(self, observations: list[Message]) -> str:
        """What the template writes from the end of the assistant's text to the start of its next turn."""
        reply = {"role": "assistant", "content": _REPLY}
        text = self._template.render([_QUESTION, reply, *observations], opens_a_turn=True)
        return text.partition(_REPLY)[2]
