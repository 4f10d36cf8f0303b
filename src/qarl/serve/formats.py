"""The JSON of replies: a completion, or the chunks of one that streams."""

import codecs
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from qarl.sample.runner import Token
from qarl.serve.bodies import Body, ChatBody
from qarl.serve.reader import Piece
from qarl.serve.vocabulary import Vocabulary

Json = dict[str, Any]

# JSON has no -inf, and this is what OpenAI writes for it.
_LOWEST_LOGPROB = -9999.0


class Format:
    """One request's reply."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    continues_prompt = False
    """Whether a client appends the text to its prompt."""

    def __init__(self, body: Body, model_name: str, vocabulary: Vocabulary) -> None:
        self.body = body
        self._vocabulary = vocabulary
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def completion(self, choices: list[Json], usage: Json | None = None) -> Json:
        """A whole reply, or one chunk."""
        return self._header | {"choices": choices, "usage": usage}

    def choice(self, index: int, piece: Piece) -> Json:
        logprobs = None if self.body.num_top_logprobs is None else self._logprobs(index, piece.tokens)
        return {"index": index, **self._content(piece), "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def openings(self) -> list[Json]:
        """The chunks that a stream starts with."""
        return []

    def _content(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        raise NotImplementedError


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.completion([{"index": index} | opening]) for index in range(self.body.n)]

    def _content(self, piece: Piece) -> Json:
        message: Json = {"content": piece.text}
        if piece.calls:
            calls = piece.calls if self.body.parallel_tool_calls else piece.calls[:1]
            message["content"] = piece.text or None
            message["tool_calls"] = [self._tool_call(index, call) for index, call in enumerate(calls)]
        return {"delta": message} if self.body.stream else {"message": {"role": "assistant"} | message}

    def _tool_call(self, index: int, call: Json) -> Json:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        tool_call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return {"index": index} | tool_call if self.body.stream else tool_call

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        entries = []
        for token in tokens:
            top = [self._entry(id, logprob) for id, logprob in _likeliest(token)]
            entries.append(self._entry(token.id, token.logprob) | {"top_logprobs": top})
        return {"content": entries}

    def _entry(self, id: int, logprob: float) -> Json:
        spelling = self._vocabulary.bytes_of(id)
        return {"token": _as_text(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}


class TextFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    continues_prompt = True

    def __init__(self, body: Body, model_name: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, model_name, vocabulary)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        spellings = [self._vocabulary.bytes_of(token.id) for token in tokens]
        return {
            "tokens": [_as_text(spelling) for spelling in spellings],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top_by_text(token) for token in tokens],
            "text_offset": [self._offsets[index].advance(spelling) for spelling in spellings],
        }

    def _top_by_text(self, token: Token) -> dict[str, float]:
        """This endpoint always lists the sampled token too."""
        top: dict[str, float] = {}
        for id, logprob in [*_likeliest(token), (token.id, token.logprob)]:
            top.setdefault(_as_text(self._vocabulary.bytes_of(id)), _finite(logprob))
        return top


class _Offsets:
    """Counts the characters of a response's tokens."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def advance(self, spelling: bytes) -> int:
        """Where the next token starts."""
        start = self._length
        self._length += len(self._decoder.decode(spelling))
        return start


def _likeliest(token: Token) -> Iterator[tuple[int, float]]:
    if token.top:
        yield from zip(token.top.token_ids.tolist(), token.top.logprobs.tolist(), strict=True)


def _as_text(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
