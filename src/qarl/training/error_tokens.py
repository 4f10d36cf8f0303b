"""Error tokens: the repeated and garbled stretches of a response.

A quantized sampler can drift into such text, whose tiny probabilities let its ratios dominate an update. The rules are
qarl's own and read only the text. The flags change no reward and no gradient.

Repetition is one unit of text repeated exactly, back to back. Sizes are in UTF-8 bytes. It is flagged from:
- 5 copies and 64 bytes, for words or an equation of under 32 bytes;
- 3 copies, for longer words or equations;
- 4 copies and 256 bytes, for digits, punctuation, LaTeX or code.

Garbled text is:
- U+FFFD other than at the very end, a surrogate, a private-use character, or a control other than tab, form feed and
  line ends;
- UTF-8 read as Windows-1252;
- two scripts that touch, neither being Latin or Greek. Chinese, Japanese and Korean count as one;
- a Latin word of three or more letters that touches a script which makes up under a tenth of the text's letters.

A loop that varies, such as counting upwards, is not found. Nor is nonsense made of ordinary letters.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["repetition", "garbled"]
KINDS: tuple[Kind, ...] = ("repetition", "garbled")

# Repetition. A loop is noticed when this many characters in a row have been seen before.
_NGRAM = 16
# LaTeX commands and constants of code, which look like words but repeat for good reasons.
_NOT_PROSE = re.compile(r"\\[A-Za-z]+|\b(?:None|True|False|true|false|null|NULL|nan|NaN|0x\w+)\b")
_WORD = re.compile(r"[^\W\d_]{2}")
_EQUATION = re.compile(r"\w ?= ?-?\w")
_CODE = re.compile(r"[\\&{}\[\]|;_\"]")

# Garbled text. The replacement character, controls other than tab and line ends, surrogates and private-use characters.
_BROKEN = re.compile("[\ufffd\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\uf8ff\U000f0000-\U0010ffff]+")
# UTF-8 that was read as Windows-1252.
_MOJIBAKE = re.compile("(?:Ã[\xa1-\xbf]|â€[™œ“”˜¦¢\x9d])+")
# Anything beyond the Latin letters and their accents.
_NOT_LATIN = re.compile("[^\x00-\u036f]+")
# Part of a Latin word, before or after a run of another script. A LaTeX command is no word.
_LATIN_BEFORE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,20}[a-z]$")
_LATIN_AFTER = re.compile(r"[a-z]{3,20}")
# Scripts, by the first word of a character's Unicode name. These count as one, since they are written together.
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "IDEOGRAPHIC", "HALFWIDTH")
# Formulas use these among the letters of any language.
_NEUTRAL = ("LATIN", "GREEK", "MATHEMATICAL", "MODIFIER", "FULLWIDTH", "SUPERSCRIPT")


@dataclass(frozen=True)
class Span:
    """The characters `text[start:end]`."""

    kind: Kind
    start: int
    end: int


class _Run(NamedTuple):
    """Consecutive letters of one script."""

    script: str
    start: int
    end: int


def find_errors(text: str) -> list[Span]:
    """The flagged spans, by their start. Spans of one kind never overlap."""
    # The length limit can cut a character's bytes in two, which is no fault of the model's.
    whole = text.removesuffix("\ufffd")
    garbled = []
    for pattern in (_BROKEN, _MOJIBAKE):
        garbled += [match.span() for match in pattern.finditer(whole)]
    runs = _non_latin_runs(text)
    garbled += _touching_scripts(runs)
    garbled += _stray_letters(text, runs)
    spans = _merge("repetition", _loops(text)) + _merge("garbled", garbled)
    return sorted(spans, key=lambda span: span.start)


def error_metrics(spans: Sequence[Sequence[Span]]) -> dict[str, float]:
    """The share of responses with each kind of error, given each response's spans."""
    responses_with: Counter[Kind] = Counter()
    for response_spans in spans:
        responses_with.update({span.kind for span in response_spans})
    num_responses = max(len(spans), 1)
    return {f"errors/{kind}": responses_with[kind] / num_responses for kind in KINDS}


def _loops(text: str) -> Iterator[tuple[int, int]]:
    """The stretches in which one unit of text repeats back to back.

    When an n-gram comes again, the distance to its last place is a candidate for the unit's length, or period. The
    match is followed as far as it goes and is not searched again, so the time is linear in the text's length.
    """
    last_seen: dict[str, int] = {}
    searched_until = 0
    for position in range(len(text) - _NGRAM + 1):
        ngram = text[position : position + _NGRAM]
        start = last_seen.get(ngram)
        last_seen[ngram] = position
        if start is None or position < searched_until:
            continue

        period = position - start
        end = position + _NGRAM
        while end < len(text) and text[end] == text[end - period]:
            end += 1
        searched_until = end - _NGRAM + 1
        if end - position < period:  # Not even the second copy is whole.
            continue

        # The first copy may begin before the n-gram that matched.
        earliest = max(start - period, 0)
        while start > earliest and text[start - 1] == text[start - 1 + period]:
            start -= 1
        unit = text[start : start + period]
        if _repeats_too_often(unit, copies=(end - start) / period):
            yield start, end


def _repeats_too_often(unit: str, copies: float) -> bool:
    unit_bytes = len(unit.encode(errors="replace"))
    total_bytes = unit_bytes * copies
    if total_bytes < 64:
        return False
    if _is_prose(unit):
        return copies >= (3 if unit_bytes >= 32 else 5)
    # Matrices, tables, rules and digits repeat for good reasons, so they are allowed more.
    return copies >= 4 and total_bytes >= 256


def _is_prose(unit: str) -> bool:
    """Whether the unit is words or an equation, rather than digits, punctuation, LaTeX or code."""
    # The unit may begin in the middle of a word or a command, so look at the middle one of three copies.
    three_copies = _NOT_PROSE.sub("\\\\", unit * 3)
    third = len(three_copies) // 3
    middle = three_copies[third : len(three_copies) - third + 2]
    if _CODE.search(middle):
        return False
    return bool(_WORD.search(middle) or _EQUATION.search(three_copies))


def _non_latin_runs(text: str) -> list[_Run]:
    runs = []
    for match in _NOT_LATIN.finditer(text):
        start = match.start()
        for script, characters in itertools.groupby(match[0], _script):
            end = start + len(list(characters))
            if script:
                runs.append(_Run(script, start, end))
            start = end
    return runs


def _touching_scripts(runs: list[_Run]) -> Iterator[tuple[int, int]]:
    """Two scripts with nothing between them."""
    for first, second in itertools.pairwise(runs):
        if first.end == second.start:
            yield first.start, second.end


def _stray_letters(text: str, runs: list[_Run]) -> Iterator[tuple[int, int]]:
    """Letters that touch a Latin word, and whose script makes up under a tenth of the text's letters."""
    if not runs:
        return
    num_letters = sum(map(str.isalpha, text))
    letters_of: Counter[str] = Counter()
    for run in runs:
        letters_of[run.script] += run.end - run.start
    for run in runs:
        if letters_of[run.script] * 10 >= num_letters:
            continue
        # The pattern is at most 21 characters long.
        before = _LATIN_BEFORE.search(text, max(run.start - 21, 0), run.start)
        after = _LATIN_AFTER.match(text, run.end)
        if before or after:
            start = before.start() if before else run.start
            end = after.end() if after else run.end
            yield start, end


@functools.lru_cache(maxsize=8192)
def _script(character: str) -> str:
    """The writing system of a letter, or "" for a character that may stand beside any."""
    is_symbol = "\u2100" <= character <= "\u214f"  # Letter-like symbols: ℝ, ℓ, ℵ.
    if is_symbol or not character.isalpha():
        return ""
    script = re.split("[ -]", unicodedata.name(character, ""))[0]
    if script in _NEUTRAL:
        return ""
    return "CJK" if script in _EAST_ASIAN else script


def _merge(kind: Kind, ranges: Iterable[tuple[int, int]]) -> list[Span]:
    """The ranges as spans, with those that touch or overlap joined."""
    spans: list[Span] = []
    for start, end in sorted(ranges):
        if spans and start <= spans[-1].end:
            last = spans.pop()
            spans.append(Span(kind, last.start, max(last.end, end)))
        else:
            spans.append(Span(kind, start, end))
    return spans
