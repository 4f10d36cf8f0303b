"""Splitting an answer into its value, its magnitude and its unit."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from qarl.rewards import answers, latex, numerals
from qarl.rewards.answers import Answer

_CURRENCY = re.compile(r"\\?([$€£¥₹])")
_NOISE = re.compile(r"\\! ?|\\(?:left|right)\b")
_AS_LATEX = {"−": "-", "{,}": ",", "π": r"\pi ", "≤": r"\le ", "≥": r"\ge ", "∞": r"\infty ", "∪": r"\cup "}

# The ways in which a unit ends an answer.
_POWER = r"(?:\^\{?-?\d\}?|[²³])?"
_IN_TEXT_COMMANDS = rf"(?: ?/? ?\\(?:text|mathrm|mbox) ?\{{(?! ?[ie] ?\}})(?:[^{{}}\d]|(?<=\^)\d)*\}}{_POWER}){{1,4}}"
_IN_BRACKETS = rf" \((?:[A-Za-z][A-Za-z /]+|[mgs]){_POWER}\)"
_DEGREES = r" ?(?:\^ ?\{?\\circ\}?|°) ?[CF]?"
_MARKED_UNIT = re.compile(rf"(?<=[\w}})])(?:{_IN_TEXT_COMMANDS}|{_IN_BRACKETS}|{_DEGREES})$")
_ABBREVIATION = r"[ckm]m|[km]g|ft|in|mi|m[lL]|lb|oz|hr|sq\.?|bn|(?i:[ap]\.?m)|[百千万亿¢]"
_WORD_AFTER_SPACE = r"(?<= )(?:[A-Za-z]{3,}|mn|ms|yd|yr|[kKMG][BWJV]|Hz|eV|AD|BC)"
_UNIT_IN_WORDS = re.compile(rf"(?<=\d) ?(?:{_ABBREVIATION}|{_WORD_AFTER_SPACE})(?:[ /][A-Za-z]+){{0,3}}{_POWER}$")
# A single letter could be a variable, so it is a unit only where the reference is a number.
_UNIT_LETTER = re.compile(rf"(?<=\d)(?: ?[mgshL]| [NJWVK])(?:/[sh])?{_POWER}$")
_MAGNITUDE_LETTERS = {"K": 10**3, "M": 10**6, "B": 10**9}


@dataclass(frozen=True)
class Quantity:
    """An answer, with what does not bear on its value taken out of its text."""

    text: str
    magnitude: Fraction
    """What a word such as "million" multiplies it by."""
    unit: str

    @property
    def number(self) -> numerals.Number | None:
        number = numerals.read_number(self.text)
        return replace(number, value=number.value * self.magnitude) if number else None

    @property
    def stated_unit(self) -> str:
        return "%" if self.text.endswith("%") else self.unit

    @property
    def formula(self) -> str:
        return self.text if self.magnitude == 1 else rf"({self.text}) \cdot {self.magnitude}"


def read_quantity(answer: Answer) -> Quantity:
    text = answers.with_currency(latex.without_emphasis(answer.text))
    currency = " ".join(dict.fromkeys(_CURRENCY.findall(text)))
    text = _NOISE.sub("", _CURRENCY.sub("", latex.with_plain_spaces(text)))
    for symbol, command in _AS_LATEX.items():
        text = text.replace(symbol, command)
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text)
    text = " ".join(text.split()).rstrip(". ")
    if latex.TEXT_COMMAND.fullmatch(text):
        text = latex.without_text_commands(text).strip().rstrip(".")

    unit = answer.unit
    for pattern in (_MARKED_UNIT, _MARKED_UNIT, _UNIT_IN_WORDS):  # Twice, as in 30^\circ \text{C}.
        if match := pattern.search(text):
            text, unit = text[: match.start()], f"{match[0]} {unit}"
    unit = " ".join(latex.without_text_commands(unit).split()).strip("()")
    magnitude, unit = numerals.split_magnitude(unit)
    if re.match(r"per ?cent\b", unit) and text[-1:].isdigit():
        text += "%"
    text = re.sub(r"^(\d\d?):00$", r"\1", text)  # 3:00 p.m. is 3 p.m.
    return Quantity(text, magnitude, f"{currency} {unit}".strip())


def with_unit_letter(quantity: Quantity) -> Quantity:
    """Read `19m` as 19 metres."""
    letter = _UNIT_LETTER.search(quantity.text)
    if not letter or not numerals.read_number(quantity.text[: letter.start()]):
        return quantity
    return replace(quantity, text=quantity.text[: letter.start()], unit=f"{letter[0]} {quantity.unit}")


def with_magnitude_letter(quantity: Quantity) -> Quantity:
    """Read `5k` and `5 M` as 5,000 and 5,000,000. After a currency sign, `m` is millions too.

    `300 K` is a temperature, and `0.5 M` a concentration.
    """
    text, unit = quantity.text, quantity.unit
    if letter := re.fullmatch(r"(\W*)([kMB])", unit):
        text, unit = f"{text} {letter[2]}", letter[1]
    suffix = " ?[kKMBm]" if _CURRENCY.match(unit) else "[kKMB]"
    if not re.fullmatch(rf"[\d.,]+{suffix}|[1-9][\d.,]* [kMB]", text):
        return quantity
    magnitude = Fraction(_MAGNITUDE_LETTERS[text[-1].upper()])
    return Quantity(text[:-1].strip(), magnitude, unit)
