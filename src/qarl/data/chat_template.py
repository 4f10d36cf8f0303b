"""A model's chat template: writing messages with it, and telling whether a text has been through one already."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from qarl.data.control_tokens import ControlTokens
from qarl.errors import QarlError
from qarl.records import Message

THINK_TAGS = ("<think>", "</think>")
_THINK = THINK_TAGS[0]
_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*(?:format\s*=\s*)?(["'])(?P<format>[^"']*)\1\s*\)""")

# How the well-known templates start, and how they open the assistant's turn. DeepSeek's bars are U+FF5C.
_KNOWN_START = re.compile(r"\s*(<[|\uff5c][^<>\n]{1,40}>|<s>|<bos>|<start_of_turn>|\[INST\]|\[gMASK\])")
_KNOWN_ASSISTANT = re.compile(
    r"\|>assistant\b|<[|\uff5c]assistant[|\uff5c]>|<start_of_turn>model|\[/INST\]", re.IGNORECASE
)

# Stand-in conversations, which show what a template writes around a question.
_SYSTEM, _QUESTION = "QARL_SYSTEM", "QARL_QUESTION"
_PROBES = (
    [{"role": "user", "content": _QUESTION}],
    [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _QUESTION}],
)


def looks_templated(text: str) -> bool:
    """Whether a text is a whole prompt in some well-known chat template."""
    return bool(_KNOWN_START.match(text) and _KNOWN_ASSISTANT.search(text))


class ChatTemplate:
    """For a model without a template, messages are plain text with a blank line between them."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any], now: datetime | None) -> None:
        """A template that writes the date writes `now`, or by default today's."""
        self._tokenizer = tokenizer
        self._variables = variables
        self._now = now
        self.source: str | None = None
        """The Jinja text of the template that the variables choose."""
        if tokenizer.chat_template:
            try:
                self.source = tokenizer.get_chat_template(variables.get("chat_template"), variables.get("tools"))
            except ValueError as error:
                raise _refusal(error) from None
        if self.source and now:
            # transformers lets no function into a template, so each call is replaced by its result.
            self.source = _DATE_CALL.sub(lambda call: json.dumps(now.strftime(call["format"])), self.source)

        self._probes = self._render_probes()
        self.control_tokens = ControlTokens(self._control_token_names())
        self._bos = self._own_bos()
        self._starts = self._own_starts()
        after_question = self._probes[0].rpartition(_QUESTION)[2] if self._probes else ""
        assistant_header, think, rest = after_question.partition(_THINK)
        self._assistant_header = _without_spaces(assistant_header)
        self._own_thinking = think + rest
        """What the template itself writes from <think> on, when it opens the assistant's turn."""

    def without_tools(self) -> "ChatTemplate":
        return ChatTemplate(self._tokenizer, self._variables | {"tools": None}, self._now)

    def render(self, messages: list[Message], opens_a_turn: bool = False) -> str:
        """A last message of the assistant is left open, for the model to continue, unless `opens_a_turn`."""
        if self.source is None:
            return "\n\n".join(message["content"] for message in messages)
        is_started = messages[-1]["role"] == "assistant" and not opens_a_turn
        return self._apply(messages, add_generation_prompt=not is_started, continue_final_message=is_started)

    def render_finished(self, messages: list[Message]) -> str:
        """The last message is closed, and no turn is opened after it."""
        return self._apply(messages, add_generation_prompt=False)

    def _apply(self, messages: list[Message], **ending: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                **ending,
                **self._variables | {"chat_template": self.source},
            )
        except Exception as error:  # A template can fail in any way that Jinja or its expressions can.
            raise _refusal(error) from None

    def render_started_thinking(self, messages: list[Message]) -> str | None:
        """For a last message of the assistant whose <think> the template would double or refuse. Otherwise None."""
        *earlier, last = messages
        if not (self.source and earlier and last["role"] == "assistant" and _THINK in last["content"]):
            return None
        text = self.render(earlier).removesuffix(self._own_thinking) + last["content"]
        with suppress(QarlError):
            if self.render(messages).count(_THINK) <= text.count(_THINK):
                return None
        return text

    def wrote(self, text: str) -> bool:
        """Whether a text is a whole prompt in this template: it starts as one does, and opens the assistant's turn."""
        if self.source is None:
            return looks_templated(text)
        if not self._assistant_header or not text.lstrip().startswith(self._starts):
            return False
        return self._assistant_header in _without_spaces(text)

    def with_one_bos(self, text: str) -> str:
        """A templated text, so that its ids start with one BOS token if the model's prompts do."""
        if self.source is None:
            return text.removeprefix(self._bos)  # The tokenizer adds its own.
        return text if text.lstrip().startswith(self._bos) else self._bos + text

    def _render_probes(self) -> list[str]:
        probes = []
        for messages in _PROBES if self.source else ():
            # Some templates need a system message, and some refuse one.
            with suppress(QarlError):
                probes.append(self.render(messages))
        return [probe for probe in probes if _QUESTION in probe]

    def _control_token_names(self) -> list[str]:
        """Special tokens, and added tokens that frame a turn: DeepSeek's are not marked as special."""
        names = []
        for token in self._tokenizer.added_tokens_decoder.values():
            is_ordinary = token.content.isspace() or token.content in THINK_TAGS
            frames_a_turn = not is_ordinary and any(token.content in probe for probe in self._probes)
            if token.special or frames_a_turn:
                names.append(token.content)
        return names

    def _own_bos(self) -> str:
        """The BOS token if the model's prompts start with it, and otherwise an empty text."""
        bos = self._tokenizer.bos_token or ""
        if self.source is None:
            return bos if self._tokenizer.encode("")[:1] == [self._tokenizer.bos_token_id] else ""
        # Some models name the token that opens every turn as their BOS.
        is_written_once = any(probe.startswith(bos) and probe.count(bos) == 1 for probe in self._probes)
        return bos if is_written_once else ""

    def _own_starts(self) -> tuple[str, ...]:
        """What a prompt in this template can start with: its BOS, or the control token or the line after that."""
        starts = [self._bos]
        for probe in self._probes:
            opening = re.split(f"{_SYSTEM}|{_QUESTION}", probe)[0].removeprefix(self._bos).strip()
            starts.append(self.control_tokens.at_start(opening) or opening.partition("\n")[0])
        return tuple(filter(None, starts))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _refusal(error: Exception) -> QarlError:
    return QarlError(
        f"the model's chat template refuses a prompt: {error!s:.300}. "
        "Check the messages' roles, --system-prompt and --chat-template-args."
    )
