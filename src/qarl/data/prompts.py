"""From a problem's prompt to the token ids that the model sees."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from pydantic import Field, field_validator

from qarl.data.chat_template import THINK_TAGS, ChatTemplate, looks_templated
from qarl.data.control_tokens import MARK, tokenize
from qarl.data.messages import edit_question, read_prompt
from qarl.errors import QarlError
from qarl.records import Message, Problem, Prompt
from qarl.settings import Settings

log = logging.getLogger(__name__)

_BATCH_SIZE = 512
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
    for pair in text.split(","):
        if not pair.strip():
            continue
        name, equals, value = pair.partition("=")
        if not equals or not name.strip().isidentifier():
            raise ValueError("write NAME=VALUE, or a JSON object")
        variables[name.strip()] = _parse_value(value.strip())
    return variables


def _parse_value(text: str) -> Any:
    """A truth value in any case, other JSON, or else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text


class _Case(Enum):
    """A prompt that is not simply put into the chat template."""

    TEMPLATED = auto()
    OTHER_TEMPLATE = auto()
    ESCAPED = auto()
    STARTED_THINKING = auto()


class _Rendered(NamedTuple):
    text: str
    cases: list[_Case]


_NOTICES = {
    _Case.TEMPLATED: "already hold a chat template. They are used as they are, without --system-prompt, "
    "--prompt-template or --chat-template-args.",
    _Case.OTHER_TEMPLATE: "hold another model's chat template, which this model sees as part of the question.",
    _Case.ESCAPED: "hold the name of a special token. It stays ordinary text.",
}
_CHANGES = {
    _Case.TEMPLATED: "Prompts that already hold a chat template are now used as they are.",
    _Case.ESCAPED: "The names of special tokens inside a problem now stay ordinary text.",
    _Case.STARTED_THINKING: "A prompt that ends in the assistant's <think> no longer gets a second one.",
}
_DATE_CHANGE = "The model's chat template writes the date, and the run's first date was not recorded."


def encode_prompt(
    prompt: Prompt, tokenizer: Any, settings: PromptSettings, *, now: datetime | None = None
) -> list[int]:
    """Text is one user message for a tokenizer with a chat template, and stays plain text for one without.

    A chat template that writes the date writes `now`, or by default today's.
    """
    if not isinstance(prompt, str):
        prompt = read_prompt("the prompt", prompt)
    template = ChatTemplate(tokenizer, settings.chat_template_args, now)
    [ids] = tokenize(tokenizer, [render_prompt(prompt, template, settings)])
    if not ids:
        raise QarlError("the prompt is empty. The model needs at least one token to continue.")
    return ids


def render_prompt(prompt: Prompt, template: ChatTemplate, settings: PromptSettings) -> str:
    rendered = _render(prompt, template, settings)
    if _Case.OTHER_TEMPLATE in rendered.cases:
        raise _other_template("the prompt", prompt)
    return rendered.text


def encode_problems(
    problems: Iterable[Problem],
    tokenizer: Any,
    settings: PromptSettings,
    limit: int | None = None,
    *,
    now: datetime | None = None,
    resuming: bool = False,
) -> list[tuple[Problem, list[int]]]:
    """Each problem with its token ids, without those beyond `max_prompt_tokens` or `limit`, the model's own room.

    Another model's chat template is refused. A run that is `resuming` has trained on it already, and is only warned.
    """
    label = getattr(problems, "name", "the data")
    problems = list(problems)
    template = ChatTemplate(tokenizer, settings.chat_template_args, now)
    max_tokens = settings.max_prompt_tokens if limit is None else min(limit, settings.max_prompt_tokens)

    kept = []
    skipped_lengths = []
    cases: Counter[_Case] = Counter()
    for start in range(0, len(problems), _BATCH_SIZE):
        batch = problems[start : start + _BATCH_SIZE]
        texts = []
        for problem in batch:
            rendered = _render(problem.prompt, template, settings)
            if _Case.OTHER_TEMPLATE in rendered.cases and not resuming:
                raise _other_template(f"{label}: a prompt", problem.prompt)
            cases.update(rendered.cases)
            texts.append(rendered.text)
        for problem, ids in zip(batch, tokenize(tokenizer, texts), strict=True):
            if len(ids) <= max_tokens:
                kept.append((problem, ids))
            else:
                skipped_lengths.append(len(ids))

    for case, notice in _NOTICES.items():
        if cases[case]:
            log.warning("%s: %d of %d prompts %s", label, cases[case], len(problems), notice)
    if skipped_lengths:
        _report_skipped(label, skipped_lengths, len(problems), max_tokens, settings)
    return kept


def prompt_room(positions: int, max_new_tokens: int) -> int:
    """The longest prompt after which a model has positions for a whole response."""
    if positions <= max_new_tokens:
        raise QarlError(f"the model has only {positions} positions. Lower --max-new-tokens.")
    return positions - max_new_tokens


def new_encodings(problems: Iterable[Problem], tokenizer: Any, settings: PromptSettings) -> list[str]:
    """A sentence for each rule that gives some of these prompts other ids than the first release of qarl did."""
    # Two moments that differ in every part.
    template = ChatTemplate(tokenizer, settings.chat_template_args, datetime(2001, 2, 3, 4, 5, 6))
    later_template = ChatTemplate(tokenizer, settings.chat_template_args, datetime(2012, 11, 20, 21, 22, 23))
    may_write_date = template.source != later_template.source

    cases = set()
    writes_date = False
    for problem in problems:
        rendered = _render(problem.prompt, template, settings)
        # The first release put every prompt into the template as it was, and stopped if that was refused.
        with suppress(QarlError):
            if rendered.cases and rendered.text != template.render(as_messages(problem.prompt, settings)):
                cases.update(rendered.cases)
        if may_write_date and not writes_date:
            writes_date = rendered.text != _render(problem.prompt, later_template, settings).text

    sentences = [sentence for case, sentence in _CHANGES.items() if case in cases]
    return [*sentences, _DATE_CHANGE] if writes_date else sentences


def _render(prompt: Prompt, template: ChatTemplate, settings: PromptSettings) -> _Rendered:
    """The text to tokenize. Only the template, the settings and a wholly templated prompt make control tokens."""
    cases = []
    question = _lone_question(prompt)
    if template.wrote(question):
        return _Rendered(template.with_one_bos(question), [_Case.TEMPLATED])
    if looks_templated(question):
        cases.append(_Case.OTHER_TEMPLATE)

    messages = as_messages(escape_prompt(prompt, template), settings)
    if not messages:
        raise QarlError("the prompt has only a system message, which the empty --system-prompt removes.")
    text = template.render_started_thinking(messages)
    if text is None:
        text = template.render(messages)
    else:
        cases.append(_Case.STARTED_THINKING)
    if MARK in text:
        cases.append(_Case.ESCAPED)
    return _Rendered(text, cases)


def _lone_question(prompt: Prompt) -> str:
    """The text of a prompt that is a text or one user message. For any other, an empty text."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1 and prompt[0]["role"] == "user":
        return prompt[0]["content"]
    return ""


def escape_prompt(prompt: Prompt, template: ChatTemplate) -> Any:
    if isinstance(prompt, str):
        return template.control_tokens.escape(prompt)
    messages = []
    for message in prompt:
        # The assistant's thinking is marked with these tags, and templates look for them.
        allowed = THINK_TAGS if message["role"] == "assistant" else ()
        messages.append(template.control_tokens.escape(message, but=allowed))
    return messages


def as_messages(prompt: Prompt, settings: PromptSettings) -> list[Message]:
    """The prompt as messages, with --prompt-template and --system-prompt applied."""
    if prompt_template := settings.prompt_template:
        prompt = edit_question(prompt, lambda question: prompt_template.replace("{prompt}", question))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if settings.system_prompt is None:
        return messages
    others = [message for message in messages if message["role"] != "system"]
    if not settings.system_prompt:
        return others
    return [{"role": "system", "content": settings.system_prompt}, *others]


def _other_template(subject: str, prompt: Prompt) -> QarlError:
    return QarlError(
        f"{subject} already holds another model's chat template: {_lone_question(prompt)!r:.80}. "
        "Give the plain question or its messages, or use the model that it was written for."
    )


def _report_skipped(label: str, lengths: list[int], total: int, max_tokens: int, settings: PromptSettings) -> None:
    """Warn of the prompts that are too long, or refuse the data if all are."""
    if max_tokens == settings.max_prompt_tokens:
        remedy = "Raise --max-prompt-tokens."
    else:
        remedy = "The model's context leaves no more room: lower --max-new-tokens."
    if len(lengths) == total:
        raise QarlError(
            f"{label}: every prompt is over {max_tokens} tokens (the shortest has {min(lengths)}). {remedy}"
        )
    skipped = f"skipped {len(lengths)} of {total} prompts that are over {max_tokens} tokens"
    log.warning("%s: %s (the longest has %d). %s", label, skipped, max(lengths), remedy)
