"""Comparing a final answer with the reference: numbers and words here, the rest by math-verify in a worker."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from qarl.rewards import answers

# Longer text is no one's answer, and the limit bounds the time of every pattern below.
MAX_ANSWER_LENGTH = 2000
# The default time limit of one comparison.
GRADE_SECONDS = 5.0

_SPACING = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad\b|~|\\displaystyle|\{ ?\}")
_NOISE = re.compile(r"\\! ?|\\?[$€£¥₹]|(?<!\d)\*\*|\*\*(?!\d)|\\(?:left|right)\b")
_TEXT = r"\\(?:text|math|mbox)(?:bf|rm|it|normal)? ?\{([^{}]*)\}"
_POWER = r"(?:\^\{?-?\d\}?|[²³])?"
_UNIT = re.compile(
    rf"(?<=[\w}})])(?:(?: ?/? ?\\(?:text|mathrm|mbox) ?\{{(?! ?[ie] ?\}})[^{{}}\d]*\}}{_POWER}){{1,4}}"
    rf"| \((?:[A-Za-z][A-Za-z /]+|[mgs]){_POWER}\)| ?(?:\^ ?\{{?\\circ\}}?|°)[CF]?)$"
)
_UNIT_WORDS = re.compile(
    rf"(?<=\d) ?(?:[ckm]m|[km]g|ft|in|mi|m[lL]|lb|oz|hr|sq|(?<= )[A-Za-z]{{3,}})(?:[ /][A-Za-z]+){{0,3}}{_POWER}$"
)
_UNIT_LETTER = re.compile(rf"(?<=\d) ?[mgshL](?:/[sh])?{_POWER}$")
_DIGITS = r"(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_DECIMAL = re.compile(
    rf"({_DIGITS})(?:[eE]([-+]?\d{{1,4}})"
    rf"| ?(?:\\times|\\cdot|[×x*]) ?10\^(?:\{{ ?([-+]?\d{{1,4}}) ?\}}|([-+]?\d{{1,4}})))?"
)
_FRACTION = re.compile(r"(?:(\d+) ?)??(?:\\[dt]?frac ?\{(-?\d+)\} ?\{(\d+)\}|(?<!\d)(\d+) ?/ ?(\d+))")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_WORDS = re.compile(r"(?:[^\W\d_]{3,}|[Nn]o)(?:[ '-][^\W\d_]+)*")


@dataclass(frozen=True)
class Comparison:
    """Two formulas that only math-verify can compare."""

    reference: str
    candidate: str


@dataclass(frozen=True)
class _Number:
    value: Fraction
    decimal: bool
    percent: bool


def grade_choice(response: str, answer: str) -> bool | None:
    """Whether the response chooses the reference's letter. None if it chooses nothing."""
    letter = answers.final_choice(response)
    return None if letter is None else letter == answers.option_letter(answer)


def grade_math(response: str, answer: str) -> bool | Comparison | None:
    """The verdict where no algebra is needed, and otherwise what to compare. None if the response has no answer."""
    boxed, _ = answers.boxes(answer)
    answer = boxed[-1] if boxed else answer.rpartition("####")[2]
    reference = _clean(answer.replace("$,$", ", ")) if len(answer) <= MAX_ANSWER_LENGTH else ""
    if re.fullmatch(r"\(?[A-J]\)?", reference):
        return grade_choice(response, reference)
    words = bool(_WORDS.fullmatch(reference))
    found = answers.final_answer(response, answers.count_parts(reference), words)
    if found is None:
        return (bool(reference) and len(response) <= MAX_ANSWER_LENGTH and _clean(response) == reference) or None
    if not reference or len(found) > MAX_ANSWER_LENGTH:
        return False
    candidate = _clean(found)
    if words and _WORDS.fullmatch(candidate):
        # As formulas, "odd" and "dod" would be the same product.
        return candidate.casefold() == reference.casefold()
    if candidate == reference:
        return True
    if (ours := _IN_BASE.fullmatch(reference)) and (theirs := _IN_BASE.fullmatch(candidate)):
        return ours.groups() == theirs.groups()  # math-verify ignores the base.
    expected = _number(reference)
    if expected is not None:
        candidate = _UNIT_LETTER.sub("", _result(candidate, exact="/" in reference or "frac" in reference))
        if (given := _number(candidate)) is not None:
            return _same_number(expected, given)
        if answers.is_arithmetic(candidate):
            return False
    elif "," in reference and not re.search(r"\d,\d{3}", reference):
        candidate = candidate.replace(",", ", ")  # Where a list is due, 100,200 is two numbers.
    return Comparison(reference, candidate) if candidate else None


def load_comparer() -> Callable[[Comparison], bool]:
    """Import math-verify and give the function that compares. It can run for ever, so only workers call it."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    # It warns that its own time limits are off. They need the main thread, and cannot stop a huge power.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Its list of units holds single letters, which would make `x + c` equal to `x + d`.
    rules = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = [LatexExtractionConfig(normalization_config=rules)]

    def read(text: str) -> list[Any]:
        text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2}", text)
        return parse(f"$${text}$$", config, extraction_mode="first_match", parsing_timeout=0)

    def compare(pair: Comparison) -> bool:
        reference, candidate = read(pair.reference), read(pair.candidate)
        if not verify(reference, candidate, timeout_seconds=None):
            return False
        return "%" in pair.reference + pair.candidate or not _far_apart(reference[0], candidate[0])

    compare(Comparison(r"\sqrt{8} x", r"2 x \sqrt{2}"))  # The parser builds its tables on first use.
    return compare


def _far_apart(a: Any, b: Any) -> bool:
    """math-verify rounds to six places, which makes all small numbers equal."""
    a, b = (getattr(side, "rhs", side) for side in (a, b))
    if not (getattr(a, "is_number", False) and getattr(b, "is_number", False)):
        return False
    a, b = a.evalf(30), b.evalf(30)
    return bool(a.is_finite and b.is_finite and max(abs(a), abs(b)) > 1e-100 and abs(a - b) > 1e-5 * abs(a))


def _clean(text: str) -> str:
    """Remove what does not bear on the value: delimiters, currency, spacing, emphasis and a unit."""
    text = _NOISE.sub("", _SPACING.sub(" ", answers.without_delimiters(text)))
    for symbol, latex in (("−", "-"), ("{,}", ","), ("π", r"\pi "), ("≤", r"\le "), ("≥", r"\ge ")):
        text = text.replace(symbol, latex)
    text = " ".join(re.sub(r"√(\d+)", r"\\sqrt{\1}", text).split()).rstrip(". ")
    if whole := re.fullmatch(_TEXT, text):
        text = whole[1].strip()
    for _ in range(2):  # As in 30^\circ \text{C}.
        text = _UNIT.sub("", text)
    return _UNIT_WORDS.sub("", re.sub(r" percent$", "%", text))


def _result(text: str, exact: bool) -> str:
    """The side of `12 + 7 = 19` or `x = 1/3 ≈ 0.33` that is the result."""
    sides = [side.strip() for side in _EQUALS.split(text)]
    if len(sides) == 1 or answers.count_parts(text) > 1:
        return text
    approximate = "≈" in text or "\\approx" in text
    backwards = answers.is_arithmetic(sides[-1]) or (exact and approximate)
    return sides[-2] if backwards and _number(sides[-2]) else sides[-1]


def _number(text: str) -> _Number | None:
    if text.startswith("(") and text.endswith(")") and "," not in text:
        text = text[1:-1]
    percent = text.endswith("%")
    text = text.removesuffix("%").removesuffix("\\").strip()
    sign = -1 if text.startswith("-") else 1
    text = text[1:].strip() if text.startswith(("-", "+")) else text
    if match := _DECIMAL.fullmatch(text):
        scale = Fraction(10) ** int(match[2] or match[3] or match[4] or 0)
        digits = re.sub("[, ]", "", match[1])
        return _Number(sign * Fraction(digits) * scale, "." in digits.rstrip("0").rstrip("."), percent)
    if (match := _FRACTION.fullmatch(text)) and (denominator := int(match[3] or match[5])):
        return _Number(sign * (int(match[1] or 0) + Fraction(int(match[2] or match[4]), denominator)), False, percent)
    return None


def _same_number(a: _Number, b: _Number) -> bool:
    pairs = [(a.value, b.value)]
    if a.percent != b.percent:
        pairs.append((a.value / 100, b.value) if a.percent else (a.value, b.value / 100))
    if not (a.decimal or b.decimal):
        return any(x == y for x, y in pairs)
    # A decimal may be rounded, to six places and five figures, or carry a float's noise.
    return any(abs(x - y) <= max(min(Fraction(1, 10**6), abs(x) / 10**5), abs(x) / 10**15) for x, y in pairs)
