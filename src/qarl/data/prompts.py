"""From a problem's prompt to the token ids that the model sees."""

import json
import logging
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from pydantic import Field, field_validator

from qarl.data.messages import edit_question, read_prompt
from qarl.errors import QarlError
from qarl.records import Message, Problem, Prompt
from qarl.settings import Settings

log = logging.getLogger(__name__)

_BATCH = 512
# Arguments of `apply_chat_template` itself, which would change what it returns and never reach the template.
_RESERVED = {
    *("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


class PromptSettings(Settings):
    system_prompt: str | None = None
    """A system message for every prompt. It replaces one that the data has."""
    prompt_template: str | None = None
    """Text around each question, with {prompt} where the question goes. Other braces stay as they are."""
    chat_template_args: dict[str, Any] = {}  # noqa: RUF012
    """Variables for the model's chat template, as a JSON object or as enable_thinking=false,NAME=VALUE."""
    max_prompt_tokens: int = Field(2048, gt=0)
    """Longer prompts are skipped and counted."""

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place_for_the_prompt(cls, template: str | None) -> str | None:
        if template and "{prompt}" not in template:
            raise ValueError("it needs {prompt} where the question goes")
        return template

    @field_validator("chat_template_args", mode="before")
    @classmethod
    def _as_variables(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = _parse_variables(value)
        if isinstance(value, dict):
            if reserved := _RESERVED.intersection(value):
                raise ValueError(f"qarl sets {min(reserved)} itself")
            if None in value.values():
                raise ValueError("a recipe cannot hold null, so leave that variable out")
        return value or {}


def _parse_variables(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    variables = {}
    for pair in filter(str.strip, text.split(",")):
        name, equals, value = map(str.strip, pair.partition("="))
        if not equals or not name.isidentifier():
            raise ValueError("write NAME=VALUE, or a JSON object")
        try:
            variables[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except ValueError:
            variables[name] = value
    return variables


def encode_prompt(prompt: Prompt, tokenizer: Any, settings: PromptSettings) -> list[int]:
    """Text is one user message for a tokenizer with a chat template, and stays plain text for one without."""
    checked = prompt if isinstance(prompt, str) else read_prompt("the prompt", prompt)
    [ids] = _encode([checked], tokenizer, settings)
    if not ids:
        raise QarlError("the prompt is empty. The model needs at least one token to continue.")
    return ids


def prompt_room(positions: int, max_new_tokens: int) -> int:
    """The longest prompt after which a model has positions for a whole response."""
    if positions <= max_new_tokens:
        raise QarlError(f"the model has only {positions} positions. Lower --max-new-tokens.")
    return positions - max_new_tokens


def encode_problems(
    problems: Iterable[Problem], tokenizer: Any, settings: PromptSettings, limit: int | None = None
) -> list[tuple[Problem, list[int]]]:
    """Each problem with its token ids, without those beyond `max_prompt_tokens` or `limit`, the model's own room."""
    label = getattr(problems, "name", "the data")
    problems = list(problems)
    allowed = settings.max_prompt_tokens if limit is None else min(limit, settings.max_prompt_tokens)
    kept, too_long = [], []
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        for problem, ids in zip(batch, _encode([each.prompt for each in batch], tokenizer, settings), strict=True):
            if len(ids) <= allowed:
                kept.append((problem, ids))
            else:
                too_long.append(len(ids))
    remedy = (
        "Raise --max-prompt-tokens."
        if allowed == settings.max_prompt_tokens
        else "The model's context leaves no more room: lower --max-new-tokens."
    )
    if too_long and not kept:
        raise QarlError(f"{label}: every prompt is over {allowed} tokens (the shortest has {min(too_long)}). {remedy}")
    if too_long:
        log.warning(
            "%s: skipped %d of %d prompts that are over %d tokens (the longest has %d). %s",
            *(label, len(too_long), len(problems), allowed, max(too_long), remedy),
        )
    return kept


def _encode(prompts: Sequence[Prompt], tokenizer: Any, settings: PromptSettings) -> list[list[int]]:
    chats = [_messages(prompt, settings) for prompt in prompts]
    if not tokenizer.chat_template:
        texts = ["\n\n".join(message["content"] for message in chat) for chat in chats]
        return tokenizer(texts, verbose=False)["input_ids"]
    ids = []
    for started, group in groupby(chats, key=lambda chat: chat[-1]["role"] == "assistant"):
        try:
            # The template writes any BOS itself, and this call does not let the tokenizer add a second.
            ids += tokenizer.apply_chat_template(
                list(group),
                add_generation_prompt=not started,
                continue_final_message=started,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **settings.chat_template_args,
            )
        except Exception as error:  # A template can fail in any way that Jinja or its expressions can.
            raise QarlError(
                f"the model's chat template refuses a prompt: {error!s:.300}. "
                "Check the messages' roles, --system-prompt and --chat-template-args."
            ) from None
    return ids


def _messages(prompt: Prompt, settings: PromptSettings) -> list[Message]:
    if template := settings.prompt_template:
        prompt = edit_question(prompt, lambda question: template.replace("{prompt}", question))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if settings.system_prompt is None:
        return messages
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": settings.system_prompt}, *others] if settings.system_prompt else others
