"""Reading a response while it grows, in pieces whose texts join to its whole text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from qarl.episodes.tool_calls import MalformedCall, ToolCallParser
from qarl.records import Message, Rollout
from qarl.sample.runner import Token
from qarl.serve.vocabulary import Vocabulary
from qarl.serve.worker import Choice


@dataclass
class Piece:
    text: str
    tokens: list[Token]
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has a function's name and arguments. Only the last piece has any."""
    finish_reason: str | None = None


class TextDecoder:
    """Gives text as soon as later tokens cannot change it, decoding only the last few tokens each time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._context: list[int] = []
        """The tokens of the last text that was given. Without them, a tokenizer would drop the next one's space."""
        self._pending: list[int] = []

    def add(self, ids: list[int]) -> str:
        self._pending += ids
        if not ids or self._vocabulary.may_join_the_next(ids[-1]):
            return ""
        text = self._vocabulary.decode(self._context + self._pending)
        if text.endswith("\N{REPLACEMENT CHARACTER}"):  # The rest of its bytes may follow.
            return ""
        new_text = text[len(self._vocabulary.decode(self._context)) :]
        self._context, self._pending = self._pending, []
        return new_text


class ChoiceReader:
    """The whole text is the rollout's. If the model calls tools, it is what the model wrote around the calls."""

    def __init__(
        self, choice: Choice, vocabulary: Vocabulary, parser: ToolCallParser | None, continues_prompt: bool = False
    ) -> None:
        """A text that continues its prompt keeps the space at its start, which some tokenizers drop."""
        self._choice = choice
        self._vocabulary = vocabulary
        self._parser = parser
        self._decoder = TextDecoder(vocabulary)
        self._openings = parser.openings if parser else ()
        self._barriers = [*choice.sampling.stop, *self._openings]
        """Text is held back from wherever one of these may start."""

        # The text has no special tokens, but one that opens a call must be decoded to be found.
        all_openings = " ".join(self._openings)
        self._unseen = {id for name, id in vocabulary.special_tokens.items() if name not in all_openings}
        if not choice.sampling.ignore_eos:
            self._unseen |= vocabulary.end_tokens

        self._num_read = 0
        self._num_sent = 0
        """In characters."""
        self._held = ""
        self._has_finished = False
        self._may_owe_space = continues_prompt

    def read(self, most_tokens: int | None = None) -> Piece | None:
        """The next piece, or None if there is nothing new."""
        piece = self._next_piece(most_tokens)
        if piece and self._may_owe_space and (ids := self._seen([token.id for token in piece.tokens])):
            self._may_owe_space = False
            if self._vocabulary.loses_space(ids[0]):
                piece.text = " " + piece.text
        return piece

    def _next_piece(self, most_tokens: int | None) -> Piece | None:
        if self._has_finished:
            return None
        # The worker sets the rollout after the last token, so it must be read first.
        rollout = self._choice.rollout
        end = None if most_tokens is None else self._num_read + most_tokens
        tokens = self._choice.tokens[self._num_read : end]
        self._num_read += len(tokens)
        if rollout and self._num_read == len(rollout.token_ids):
            self._has_finished = True
            return self._last_piece(rollout, tokens)
        if not tokens:
            return None

        self._held += self._decoder.add(self._seen([token.id for token in tokens]))
        text = self._held[: _first_possible_start(self._held, self._barriers)]
        if self._parser:
            text = text.rstrip()  # Space before a call is not content.
        self._held = self._held[len(text) :]
        self._num_sent += len(text)
        return Piece(text, tokens)

    def _last_piece(self, rollout: Rollout, tokens: list[Token]) -> Piece:
        message = self._parsed(rollout)
        calls = [call["function"] for call in message.get("tool_calls", [])]
        text = self._text_around_calls(rollout, message.get("reasoning_content", "")) if calls else rollout.text
        reason = "tool_calls" if calls else "stop"
        return Piece(text[self._num_sent :], tokens, calls, reason if rollout.finished else "length")

    def _parsed(self, rollout: Rollout) -> Message:
        """Empty without tools, or if one call cannot be read. They then all stay in the text."""
        if self._parser:
            with suppress(MalformedCall):
                return self._parser.parse(rollout.raw_text)
        return {}

    def _text_around_calls(self, rollout: Rollout, thinking: str) -> str:
        """What precedes the first call may have been sent, so it stays as it is. The parser finds the rest."""
        assert self._parser is not None
        text = self._vocabulary.decode(self._seen(rollout.token_ids))
        before = text[: self._first_call(text, thinking)].rstrip()
        from_first_call = rollout.raw_text[self._first_call(rollout.raw_text, thinking) :]
        after = ""
        with suppress(MalformedCall):
            after = self._parser.parse(from_first_call)["content"].strip()
        return "\n".join(filter(None, [before, after]))

    def _first_call(self, text: str, thinking: str) -> int:
        """An opening that the model only mentions while it thinks starts no call."""
        first = _first_start(text, self._openings)
        start = text.find(thinking)
        if not 0 <= start <= first:
            return first
        end = start + len(thinking)
        return end + _first_start(text[end:], self._openings)

    def _seen(self, ids: list[int]) -> list[int]:
        return [id for id in ids if id not in self._unseen]


def _first_start(text: str, barriers: Sequence[str]) -> int:
    return min((text.index(barrier) for barrier in barriers if barrier in text), default=len(text))


def _first_possible_start(text: str, barriers: Sequence[str]) -> int:
    """In a text that may go on, a barrier may also start in its last few characters."""
    first = _first_start(text, barriers)
    for barrier in barriers:
        for start in range(max(0, len(text) - len(barrier) + 1), first):
            if barrier.startswith(text[start:]):
                first = start
                break
    return first
