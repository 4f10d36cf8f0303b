"""From a conversation to token ids, with a mask over the assistant's turns.

Each turn is trained after the very ids that the model would be prompted with. Turns share a sequence for as long as
the chat template only appends. Where it rewrites history, as Qwen3's drops earlier thinking, a new sequence begins.
"""

import functools
import json
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from qarl.data.chat_template import THINK_TAGS, ChatTemplate
from qarl.data.control_tokens import tokenize
from qarl.data.conversations import Conversation, is_trained, whole_conversation
from qarl.data.prompts import PromptSettings, as_messages, escape_prompt, render_prompt
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.records import Message, Problem, Sequence

log = logging.getLogger(__name__)

_THINK, _END_THINK = THINK_TAGS
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass(frozen=True, kw_only=True)
class EncodedConversation(Problem):
    sequences: list[Sequence]


class TurnEncoder:
    def __init__(self, model: ModelFolder, settings: PromptSettings, now: datetime | None = None) -> None:
        self._tokenizer = model.tokenizer
        self._end_tokens = model.end_tokens
        self._settings = settings
        self._now = now
        self._template_for = functools.lru_cache(maxsize=16)(self._make_template)

    def encode_all(self, conversations: Iterable[Problem], most_tokens: int) -> list[EncodedConversation]:
        """Those of more than `most_tokens` are skipped and counted, since one that was cut would never end."""
        label = getattr(conversations, "name", "the data")
        kept = []
        num_skipped = 0
        for conversation in conversations:
            assert isinstance(conversation, Conversation)
            try:
                sequences = self.encode(conversation, most_tokens)
            except QarlError as error:
                raise QarlError(f"{label}, the row with the prompt {conversation.prompt!r:.80}: {error}") from None
            if sequences:
                kept.append(EncodedConversation(conversation.prompt, None, sequences=sequences))
            else:
                num_skipped += 1
        too_long = f"over {most_tokens} tokens with the response. Raise --max-prompt-tokens, if the model has room."
        if not kept:
            raise QarlError(f"{label}: every row is {too_long}")
        if num_skipped:
            log.warning("%s: skipped %d of %d rows that are %s", label, num_skipped, num_skipped + len(kept), too_long)
        return kept

    def encode(self, conversation: Conversation, most_tokens: int) -> list[Sequence]:
        """Empty if any turn, with all before it, has more than `most_tokens`."""
        sequences: list[Sequence] = []
        for context, response in self._turns(conversation):
            context_ids, response_ids = self._tokenize(context, response)
            if len(context_ids) + len(response_ids) > most_tokens:
                return []
            if sequences and (longer := _extended(sequences[-1], context_ids, response_ids)):
                sequences[-1] = longer
            else:
                sequences.append(Sequence(context_ids, response_ids))
        return sequences

    def _turns(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """For each turn that is trained, the text that prompts it and its own text."""
        template = self._template_for(json.dumps(conversation.tools))
        prompt = as_messages(escape_prompt(conversation.prompt, template), self._settings)
        messages = prompt + escape_prompt(conversation.completion, template)
        _check_messages(messages)
        roles = [message["role"] for message in messages]
        # A greeting that comes before the first question answers nothing.
        first = roles.index("user") if conversation.trains_prompt else len(prompt)
        for index in range(first, len(messages)):
            if not is_trained(messages[index]):
                continue
            if roles[index - 1] == "assistant":
                raise QarlError("two messages of the assistant follow each other. Join them into one.")
            if index == len(prompt):
                context = render_prompt(conversation.prompt, template, self._settings)
            else:
                context = template.render(messages[:index])
            yield context, _response_text(template, context, messages[: index + 1])

    def _tokenize(self, context: str, response: str) -> tuple[list[int], list[int]]:
        """The response is tokenized in its context, since alone some tokenizers give it a leading space."""
        context_ids, whole = tokenize(self._tokenizer, [context, context + response])
        response_ids = whole[len(context_ids) :]
        if whole[: len(context_ids)] != context_ids:
            # A token spans the boundary, which no sampled token can.
            [response_ids] = tokenize(self._tokenizer, [response], may_add_bos=False)
        return context_ids, _up_to_end(response_ids, self._end_tokens, self._tokenizer.eos_token_id)

    def _make_template(self, tools_json: str) -> ChatTemplate:
        variables = self._settings.chat_template_args
        template = ChatTemplate(self._tokenizer, variables, self._now)
        tools = template.control_tokens.escape(json.loads(tools_json))
        return ChatTemplate(self._tokenizer, variables | {"tools": tools}, self._now) if tools else template


def as_sequences(items: Any, model: ModelFolder, settings: PromptSettings) -> list[Sequence]:
    """For `Learner.forward_backward`: sequences as they are, and lists of messages encoded."""
    encoder = TurnEncoder(model, settings)
    positions = model.config.max_positions
    sequences = []
    for index, item in enumerate(items if isinstance(items, Iterable) else [items]):
        if isinstance(item, Sequence):
            sequences.append(item)
        elif turns := encoder.encode(whole_conversation(f"conversation {index}", item), positions):
            sequences += turns
        else:
            raise QarlError(f"conversation {index} is longer than the model's {positions} positions. Leave it out.")
    return sequences


def _check_messages(messages: list[Message]) -> None:
    """Templates skip what they do not know, and so would teach answers that come from nowhere."""
    remedy = "Write calls as the assistant's `tool_calls`, and their results with the role `tool`."
    for message in messages:
        if message["role"] not in _ROLES:
            raise QarlError(f"a message has the role {message['role']!r:.40}, not one of {', '.join(_ROLES)}. {remedy}")
        if message.get("function_call"):
            raise QarlError(f"a message has a `function_call`. {remedy}")


def _response_text(template: ChatTemplate, context: str, messages: list[Message]) -> str:
    """What the model must write after `context` for the last of the messages."""
    content, calls = messages[-1]["content"], messages[-1].get("tool_calls")
    whole = template.render_finished(messages) if template.source else ""
    written = whole.removeprefix(context)
    drops_thinking = _END_THINK in content and _END_THINK not in written
    if whole.startswith(context) and not drops_thinking and _shows_calls(template, messages, whole):
        return written
    if calls:
        raise QarlError(
            "the model's chat template leaves out tool calls, or does not write them after its own opening of the "
            "assistant's turn. Use a model with tools, or write the calls into the messages' content."
        )

    # The template cannot show the turn as it would be sampled, so the content stands alone.
    if context.rstrip().endswith(_THINK):
        if _END_THINK not in content:
            raise QarlError(
                f"the model's chat template opens each turn with {_THINK}, and a response never closes it. "
                f"Give responses that have their thinking and then {_END_THINK}."
            )
        return content.lstrip().removeprefix(_THINK).lstrip()
    is_run_together = not template.source and not context[-1:].isspace() and not content[:1].isspace()
    return f"\n\n{content}" if is_run_together else content


def _shows_calls(template: ChatTemplate, messages: list[Message], whole: str) -> bool:
    """A template that knows no tools drops the last message's calls without a word."""
    without_calls = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
    return without_calls == messages[-1] or template.render_finished([*messages[:-1], without_calls]) != whole


def _up_to_end(ids: list[int], end_tokens: Collection[int], eos: int | None) -> list[int]:
    """Sampling stops at the first end token, so a response is trained up to that, and is given one if it has none."""
    if not end_tokens:
        raise QarlError("the model has no end token to close a response with. Set eos_token_id in its config.json.")
    for index, id in enumerate(ids):
        if id in end_tokens:
            return ids[: index + 1]
    return [*ids, min(end_tokens) if eos is None else eos]


def _extended(sequence: Sequence, context_ids: list[int], response_ids: list[int]) -> Sequence | None:
    """The sequence with one more turn. None if that turn's context does not begin with the sequence."""
    so_far = sequence.prompt_ids + sequence.token_ids
    if context_ids[: len(so_far)] != so_far:
        return None
    between = context_ids[len(so_far) :]
    mask = sequence.mask + [False] * len(between) + [True] * len(response_ids)
    return Sequence(sequence.prompt_ids, sequence.token_ids + between + response_ids, mask=mask)
