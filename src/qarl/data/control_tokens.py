"""Keeping the names of a tokenizer's control tokens, such as <|im_end|>, as ordinary text.

A name is escaped by putting a mark between its characters, so that the tokenizer does not find it. A copy of the
tokenizer then drops the marks, after it has looked for its tokens and before it splits the rest.
"""

import copy
import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import AddedToken, normalizers

# Digits, since no filter of a template rewrites them. No text has these by chance.
MARK = "907315864224186577350628"


class ControlTokens:
    def __init__(self, names: Iterable[str]) -> None:
        longest_first = sorted(names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if longest_first else None

    @staticmethod
    def all_added(tokenizer: Any) -> "ControlTokens":
        """For tools' results. Not only special tokens: a result must not end itself with </tool_response> either."""
        names = [token.content for token in tokenizer.added_tokens_decoder.values()]
        return ControlTokens(name for name in names if not name.isspace())

    def at_start(self, text: str) -> str | None:
        """The control token that `text` starts with, if any."""
        match = self._pattern and self._pattern.match(text)
        return match[0] if match else None

    def escape(self, value: Any, but: Collection[str] = ()) -> Any:
        """A text, or a message with all the texts inside it, with every name escaped that is not in `but`."""
        if isinstance(value, str) and self._pattern:
            return self._pattern.sub(lambda match: match[0] if match[0] in but else MARK.join(match[0]), value)
        if isinstance(value, list):
            return [self.escape(item, but) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, but): self.escape(item, but) for key, item in value.items()}
        return value


def tokenize(tokenizer: Any, texts: list[str], may_add_bos: bool = True) -> list[list[int]]:
    """The ids of each text, in which escaped names are spelled out like any other words."""
    if not texts:
        return []
    # A chat template writes any BOS itself, so the tokenizer must not add a second.
    add_special_tokens = may_add_bos and not tokenizer.chat_template
    ids = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    for index, text in enumerate(texts):
        if MARK in text:
            ids[index] = _dropping_marks(tokenizer).encode(text, add_special_tokens=add_special_tokens).ids
    return ids


@functools.lru_cache(maxsize=1)
def _dropping_marks(tokenizer: Any) -> Any:
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    steps = [normalizers.Replace(MARK, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    # A "normalized" token is looked for after the marks are gone, so none may be one.
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized:
            options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            backend.add_tokens([AddedToken(token.content, normalized=False, **options)])
    return backend
