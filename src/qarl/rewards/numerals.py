"""Plain numbers, as exact fractions: reading and comparing them."""

import re
from dataclasses import dataclass
from fractions import Fraction

MAGNITUDES: dict[str, int | Fraction] = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6}
MAGNITUDES |= {"billion": 10**9, "trillion": 10**12, "quadrillion": 10**15, "mil": 10**6, "mn": 10**6, "bn": 10**9}
MAGNITUDES |= {"lakh": 10**5, "crore": 10**7, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
MAGNITUDES |= {"tenth": Fraction(1, 10), "hundredth": Fraction(1, 100), "thousandth": Fraction(1, 1000)}
_MAGNITUDE = re.compile(rf"[ -]?({'|'.join(MAGNITUDES)})s?(?![a-z]|[米克瓦])", re.IGNORECASE)

_UP_TO_NINETEEN = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|"
    "eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_WORD_VALUES = {word: Fraction(value) for value, word in enumerate(_UP_TO_NINETEEN.split("|"))}
_WORD_VALUES |= {word: Fraction(10 * tens) for tens, word in enumerate(_TENS.split("|"), start=2)}
_FRACTION_WORDS = {"half": Fraction(1, 2), "third": Fraction(1, 3), "quarter": Fraction(1, 4)}
_WORD = rf"(?:{_UP_TO_NINETEEN}|{_TENS}|half|thirds?|quarters?|dozen|hundred|thousand|million|billion)\b"
IN_WORDS = rf"(?i:\b(?:minus |negative |a )?{_WORD}(?:(?: and | |-){_WORD}){{0,8}})"
"""The pattern of a number such as "twenty-one" or "a half"."""

_DECIMAL = re.compile(
    r"""
    (?P<digits> (?: \d{1,3} (?:[,\ ]\d{3})+ | \d+ ) (?:\.\d*)? | \.\d+ )
    (?: [eE] (?P<e>[-+]?\d{1,4})
      | \ ? (?:\\times|\\cdot|[×x*]) \ ? 10\^ (?: \{\ ?(?P<braced>[-+]?\d{1,4})\ ?\} | (?P<bare>[-+]?\d{1,4}) )
    )?
    """,
    re.VERBOSE,
)
_FRACTION = re.compile(
    r"""
    (?: (?P<whole>\d+) \ ? )??
    (?: \\[dt]?frac \ ? \{(?P<top>-?\d+)\} \ ? \{(?P<bottom>\d+)\}
      | (?<!\d) (?P<left>\d+) \ ?/\ ? (?P<right>\d+)
    )
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    has_decimals: bool = False
    """Such a number may have been rounded."""
    is_percent: bool = False


def read_number(text: str) -> Number | None:
    """An integer, decimal, fraction or percentage. None for anything else."""
    if text.startswith("(") and text.endswith(")") and "," not in text:
        text = text[1:-1]
    is_percent = text.endswith("%")
    text = text.removesuffix("%").removesuffix("\\").strip()
    sign = -1 if text.startswith("-") else 1
    if text.startswith(("-", "+")):
        text = text[1:].strip()

    if match := _DECIMAL.fullmatch(text):
        digits = re.sub("[, ]", "", match["digits"])
        exponent = int(match["e"] or match["braced"] or match["bare"] or 0)
        has_decimals = "." in digits.rstrip("0").rstrip(".")
        return Number(sign * Fraction(digits) * Fraction(10) ** exponent, has_decimals, is_percent)
    if match := _FRACTION.fullmatch(text):
        numerator = int(match["top"] or match["left"])
        denominator = int(match["bottom"] or match["right"])
        if denominator:
            value = int(match["whole"] or 0) + Fraction(numerator, denominator)
            return Number(sign * value, is_percent=is_percent)
    return None


def value_of_words(text: str) -> Fraction:
    """The value of text that matches `IN_WORDS`."""
    words = re.findall("[a-z]+", text.lower())
    total = group = Fraction(0)  # A group is what "thousand" or "million" multiplies.
    for word in words:
        group += _WORD_VALUES.get(word, 0)
        if factor := MAGNITUDES.get(word) or _FRACTION_WORDS.get(word.removesuffix("s")):
            group = (group or Fraction(1)) * factor
            if factor >= 1000:
                total, group = total + group, Fraction(0)
    sign = -1 if text.lower().startswith(("minus", "negative")) else 1
    return sign * (total + group)


def split_magnitude(words: str) -> tuple[Fraction, str]:
    """The factor that leading words such as "hundred thousand" stand for, and the words after them."""
    factor = Fraction(1)
    while match := _MAGNITUDE.match(words):
        factor *= MAGNITUDES.get(match[1].lower(), 1)
        words = words[match.end() :]
    return factor, words


def are_equal(reference: Number, candidate: Number) -> bool:
    """A percentage equals both its share and its figure: 25% is 0.25 and 25."""
    may_be_rounded = reference.has_decimals or candidate.has_decimals
    for expected, given in _readings(reference, candidate):
        tolerance = Fraction(0)
        if may_be_rounded:
            rounding = min(Fraction(1, 10**6), abs(expected) / 10**5)  # Six places and five figures.
            float_noise = abs(expected) / 10**15
            tolerance = max(rounding, float_noise)
        if abs(expected - given) <= tolerance:
            return True
    return False


def is_restatement(first: Number, second: Number, is_rounded: bool) -> bool:
    """Whether the second is the first in another form, as in "1/3, or 0.33" and "498, or about 500"."""
    if are_equal(first, second) or (is_rounded and round(first.value) == second.value):
        return True
    has_fraction = any(each.value.denominator > 1 and not each.has_decimals for each in (first, second))
    is_rounded |= has_fraction and first.has_decimals != second.has_decimals
    is_rounded |= first.is_percent != second.is_percent
    return is_rounded and any(abs(a - b) <= abs(a) / 20 for a, b in _readings(first, second))


def _readings(a: Number, b: Number) -> list[tuple[Fraction, Fraction]]:
    readings = [(a.value, b.value)]
    if a.is_percent and not b.is_percent:
        readings.append((a.value / 100, b.value))
    if b.is_percent and not a.is_percent:
        readings.append((a.value, b.value / 100))
    return readings
