"""The tags that set a model's thinking apart from its conclusion."""

import re

from qarl.records import Prompt

_OPENING = re.compile(r"<think(?:ing)?>|\[THINK\]")
_CLOSING = re.compile(r"</think(?:ing)?>|\[/THINK\]")


def conclusion(response: str) -> str:
    """The part of a response that may hold its final answer. Thinking never does, closed or not."""
    after_thinking = _CLOSING.split(response)[-1]
    text = _OPENING.split(after_thinking, maxsplit=1)[0]
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text


def has_tags(response: str) -> bool:
    return "<answer>" in response or bool(_OPENING.search(response) or _CLOSING.search(response))


def is_opened_by(prompt: Prompt, prompt_text: str) -> bool:
    """Whether the response starts inside thinking that the chat template, or an assistant's prefill, has opened."""
    *before, after_tag = _OPENING.split(prompt_text)
    if before and not after_tag.strip():
        return True
    if isinstance(prompt, str) or not prompt or prompt[-1].get("role") != "assistant":
        return False
    prefill = str(prompt[-1].get("content"))
    return bool(_OPENING.search(_CLOSING.split(prefill)[-1]))
