"""Error tokens: the repeated and garbled stretches of a response. docs/error-tokens.md defines them."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["repetition", "garbled"]
KINDS: tuple[Kind, ...] = ("repetition", "garbled")

_GRAM = 16
_NOT_PROSE = re.compile(r"\\[A-Za-z]+|\b(?:None|True|False|true|false|null|NULL|nan|NaN|0x\w+)\b")
_WORD = re.compile(r"[^\W\d_]{2}")
_EQUATION = re.compile(r"\w ?= ?-?\w")
_CODE = re.compile(r"[\\&{}\[\]|;_\"]")
# The replacement character, controls other than tab and line ends, surrogates and private-use characters.
_BROKEN = re.compile("[\ufffd\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\uf8ff\U000f0000-\U0010ffff]+")
# UTF-8 that was read as Windows-1252.
_MOJIBAKE = re.compile("(?:Ã[\xa1-\xbf]|â€[™œ“”˜¦¢\x9d])+")
_FOREIGN = re.compile("[^\x00-\u036f]+")
_LATIN_BEFORE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,20}[a-z]$")
_LATIN_AFTER = re.compile(r"[a-z]{3,20}")
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "IDEOGRAPHIC", "HALFWIDTH")
# Formulas use these among the letters of any language.
_NEUTRAL = ("LATIN", "GREEK", "MATHEMATICAL", "MODIFIER", "FULLWIDTH", "SUPERSCRIPT")


@dataclass(frozen=True)
class Span:
    """The characters `text[start:end]`."""

    kind: Kind
    start: int
    end: int


def find_errors(text: str) -> list[Span]:
    """The flagged spans, by their start. Spans of one kind never overlap."""
    # The length limit can cut a character's bytes in two, which is no fault of the model's.
    whole = text.removesuffix("\ufffd")
    garbled = [match.span() for pattern in (_BROKEN, _MOJIBAKE) for match in pattern.finditer(whole)]
    spans = _merge("repetition", _loops(text)) + _merge("garbled", [*garbled, *_mixed_scripts(text)])
    return sorted(spans, key=lambda span: span.start)


def error_metrics(spans: Sequence[Sequence[Span]]) -> dict[str, float]:
    """The share of responses with each kind of error, given each response's spans."""
    return {
        f"errors/{kind}": sum(any(span.kind == kind for span in found) for found in spans) / max(len(spans), 1)
        for kind in KINDS
    }


def _loops(text: str) -> Iterator[tuple[int, int]]:
    """Where a few characters recur, their distance is a candidate period. Each match is followed once."""
    seen: dict[str, int] = {}
    resume = 0
    for position in range(len(text) - _GRAM + 1):
        gram = text[position : position + _GRAM]
        start, seen[gram] = seen.get(gram), position
        if start is None or position < resume:
            continue
        period, end = position - start, position + _GRAM
        while end < len(text) and text[end] == text[end - period]:
            end += 1
        resume = end - _GRAM + 1
        if end - position < period:
            continue
        earliest = max(start - period, 0)
        while start > earliest and text[start - 1] == text[start - 1 + period]:
            start -= 1
        if _is_loop(text[start : start + period], (end - start) / period):
            yield start, end


def _is_loop(unit: str, copies: float) -> bool:
    size = len(unit.encode(errors="replace"))
    if size * copies < 64:
        return False
    # Repeated, because the unit may begin in the middle of a word or a command.
    cycle = _NOT_PROSE.sub("\\\\", unit * 3)
    middle = cycle[len(cycle) // 3 : len(cycle) - len(cycle) // 3 + 2]
    if not _CODE.search(middle) and (_WORD.search(middle) or _EQUATION.search(cycle)):
        return copies >= (3 if size >= 32 else 5)
    # Matrices, tables, rules and digits repeat for good reasons.
    return copies >= 4 and size * copies >= 256


def _mixed_scripts(text: str) -> Iterator[tuple[int, int]]:
    runs = []
    for match in _FOREIGN.finditer(text):
        position = match.start()
        for script, characters in itertools.groupby(match[0], _script):
            end = position + sum(1 for _ in characters)
            if script:
                runs.append((script, position, end))
            position = end
    letters: Counter[str] = Counter()
    for script, start, end in runs:
        letters[script] += end - start
    for (_, start, touch), (_, other, end) in itertools.pairwise(runs):
        if touch == other:
            yield start, end
    total = sum(map(str.isalpha, text)) if runs else 0
    for script, start, end in runs:
        if letters[script] * 10 < total:
            before, after = _LATIN_BEFORE.search(text, max(start - 21, 0), start), _LATIN_AFTER.match(text, end)
            if before or after:
                yield before.start() if before else start, after.end() if after else end


@functools.lru_cache(maxsize=8192)
def _script(character: str) -> str:
    """The writing system of a letter, or nothing for a character that may stand beside any."""
    if not character.isalpha() or "\u2100" <= character <= "\u214f":  # Letter-like symbols: ℝ, ℓ, ℵ.
        return ""
    script = re.split("[ -]", unicodedata.name(character, ""))[0]
    return "" if script in _NEUTRAL else "CJK" if script in _EAST_ASIAN else script


def _merge(kind: Kind, ranges: Iterable[tuple[int, int]]) -> list[Span]:
    spans: list[Span] = []
    for start, end in sorted(ranges):
        if spans and start <= spans[-1].end:
            last = spans.pop()
            start, end = last.start, max(last.end, end)
        spans.append(Span(kind, start, end))
    return spans
