"""The math grader: numbers and words are compared here, and formulas are left to math-verify."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from qarl.rewards import answers, latex, numerals, thinking, units
from qarl.rewards.answers import Answer
from qarl.rewards.choices import grade_choice, reference_letters
from qarl.rewards.formulas import Comparison

MAX_ANSWER_LENGTH = 2000
"""Longer text is no one's answer, and the limit bounds the time of every pattern below."""

Verdict = bool | Comparison | None
"""Right or wrong; or what a worker must compare to find out; or None for a response with no answer."""

_CURRENCY = re.compile(r"\\?([$€£¥₹])")
_NOISE = re.compile(r"\\! ?|(?<!\d)\*\*|\*\*(?!\d)|\\(?:left|right)\b")
_AS_LATEX = {"−": "-", "{,}": ",", "π": r"\pi ", "≤": r"\le ", "≥": r"\ge ", "∞": r"\infty ", "∪": r"\cup "}

# The ways in which a unit ends an answer.
_POWER = r"(?:\^\{?-?\d\}?|[²³])?"
_IN_TEXT_COMMANDS = rf"(?: ?/? ?\\(?:text|mathrm|mbox) ?\{{(?! ?[ie] ?\}})[^{{}}\d]*\}}{_POWER}){{1,4}}"
_IN_BRACKETS = rf" \((?:[A-Za-z][A-Za-z /]+|[mgs]){_POWER}\)"
_DEGREES = r" ?(?:\^ ?\{?\\circ\}?|°) ?[CF]?"
_MARKED_UNIT = re.compile(rf"(?<=[\w}})])(?:{_IN_TEXT_COMMANDS}|{_IN_BRACKETS}|{_DEGREES})$")
_ABBREVIATION = r"[ckm]m|[km]g|ft|in|mi|m[lL]|lb|oz|hr|sq\.?|bn|(?i:[ap]\.?m)|[百千万亿¢]"
_WORD_AFTER_SPACE = r"(?<= )(?:[A-Za-z]{3,}|mn|ms|yd|yr|[kKMG][BWJV]|Hz|eV|AD|BC)"
_UNIT_IN_WORDS = re.compile(rf"(?<=\d) ?(?:{_ABBREVIATION}|{_WORD_AFTER_SPACE})(?:[ /][A-Za-z]+){{0,3}}{_POWER}$")
# A single letter could be a variable, so it is a unit only where the reference is a number.
_UNIT_LETTER = re.compile(rf"(?<=\d)(?: ?[mgshL]| [NJWVK])(?:/[sh])?{_POWER}$")
_MAGNITUDE_LETTERS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}

_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_LETTERS = r"[^\W\d_]"
# Two letters are a product such as xy, unless one is an o or a word follows.
_FIRST_WORD = rf"{_LETTERS}{{3,}}|[A-Za-z]o|[Oo][a-z]|(?!ln |pi ){_LETTERS}{{1,2}}(?= {_LETTERS}{{2}})"
_WORDS = re.compile(rf"(?:{_FIRST_WORD})(?:[ '-]{_LETTERS}+)*")
_MATH_WORDS = re.compile(r"\b(?:a?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp|sqrt|pi|inf|infinity|oo|mod|and|or)\b")


@dataclass(frozen=True)
class _Quantity:
    """An answer, with what does not bear on its value taken out of its text."""

    text: str
    magnitude: Fraction
    """What a word such as "million" multiplies it by."""
    unit: str

    @property
    def number(self) -> numerals.Number | None:
        number = numerals.read_number(self.text)
        return number.times(self.magnitude) if number else None

    @property
    def formula(self) -> str:
        return self.text if self.magnitude == 1 else rf"({self.text}) \cdot {self.magnitude}"


def grade_math(response: str, answer: str) -> Verdict:
    """Compare a response's final answer with the reference, which may be a worked solution."""
    boxed, _ = answers.boxes(answer)
    answer = boxed[-1] if boxed else answer.rpartition("####")[2]
    if len(answer) > MAX_ANSWER_LENGTH:
        answer = ""
    reference = _read(Answer(answer.replace("$,$", ", ")))
    if re.fullmatch(r"\(?[A-J]\)?", reference.text):
        return grade_choice(response, reference.text)

    verdict = _grade_value(response, reference)
    letters = reference_letters(answer)
    label = re.fullmatch(r"\(?[A-J][.):] +(?!.*\b[A-J][.):])(.+)", latex.without_text_commands(answer).strip())
    if verdict is True or not letters:
        return verdict
    if len(letters) > 1 and not _is_an_order(response, reference.text):
        choice = grade_choice(response, answer)
        return verdict if choice is None else choice
    if label:  # As in "C. 12": the letter decides, and otherwise the value.
        choice = grade_choice(response, answer)
        return _grade_value(response, _read(Answer(label[1]))) if choice is None else choice
    return verdict


def _is_an_order(response: str, reference: str) -> bool:
    """Options are listed in alphabetical order. Letters in any other, such as CBAD, may be a ranking."""
    found = answers.final_answer(response, words=True)
    texts = (reference, _read(found).text if found and len(found.text) < 30 else "")
    return any(re.fullmatch("[A-J]{3,}", text) and list(text) != sorted(text) for text in texts)


def _grade_value(response: str, reference: _Quantity) -> Verdict:
    is_words = bool(_WORDS.fullmatch(reference.text))
    found = answers.final_answer(response, answers.count_parts(reference.text), is_words)
    if found is None:
        # The response may be the reference itself, in a form that is not recognized as an answer.
        text = thinking.conclusion(response)
        is_copy = reference.text and len(text) <= MAX_ANSWER_LENGTH and _read(Answer(text)) == reference
        return True if is_copy else None
    if not reference.text or len(found.text) > MAX_ANSWER_LENGTH:
        return False

    candidate = _read(found)
    if found.is_boxed and reference.magnitude == 1 and _read(Answer(found.text)).formula == reference.text:
        # In "\boxed{2.2} million tons", the question has asked for millions.
        candidate = replace(candidate, magnitude=Fraction(1))
    if reference.number is None and (candidate.unit or _UNIT_LETTER.search(candidate.text) or " " in reference.text):
        reference = _with_unit_letter(reference)
    if reference.number is not None:
        wants_fraction = "/" in reference.text or "frac" in reference.text
        candidate = replace(candidate, text=_result(candidate.text, wants_fraction))
        candidate = _with_magnitude_letter(_with_unit_letter(candidate))
        rival = found.rival or answers.rival_within(found.text)
        if rival and _is_second_candidate(rival, candidate):
            return False
    if units.differ(_stated_unit(reference), _stated_unit(candidate)):
        return False
    return _compare(reference, candidate)


def _compare(reference: _Quantity, candidate: _Quantity) -> Verdict:
    if reference.formula == candidate.formula:
        return True
    if reference.number and candidate.number:
        return numerals.are_equal(reference.number, candidate.number)
    if reference.number and answers.is_arithmetic(candidate.text):
        return False  # Otherwise a copy of the question would be right.
    reference_in_base, candidate_in_base = _IN_BASE.fullmatch(reference.text), _IN_BASE.fullmatch(candidate.text)
    if reference_in_base and candidate_in_base:
        return reference_in_base.groups() == candidate_in_base.groups()  # math-verify ignores the base.
    if not reference.number and _are_phrases(reference.text, candidate.text):
        # As formulas, words are products of their letters, and "odd" would equal "dod".
        return _phrases(reference.text) == _phrases(candidate.text)
    if not candidate.text:
        return None
    formula = candidate.formula
    if not reference.number and "," in reference.text and not re.search(r"\d,\d{3}", reference.text):
        formula = formula.replace(",", ", ")  # Where a list is due, 100,200 is two numbers.
    return Comparison(reference.formula, formula)


def _read(answer: Answer) -> _Quantity:
    text = answers.with_currency(answer.text)
    currency = " ".join(dict.fromkeys(_CURRENCY.findall(text)))
    text = _NOISE.sub("", _CURRENCY.sub("", latex.with_plain_spaces(text)))
    for symbol, command in _AS_LATEX.items():
        text = text.replace(symbol, command)
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text)
    text = " ".join(text.split()).rstrip(". ")
    if latex.is_text_command(text):
        text = latex.without_text_commands(text).strip().rstrip(".")

    unit = answer.unit
    for pattern in (_MARKED_UNIT, _MARKED_UNIT, _UNIT_IN_WORDS):  # Twice, as in 30^\circ \text{C}.
        if match := pattern.search(text):
            text, unit = text[: match.start()], f"{match[0]} {unit}"
    unit = " ".join(latex.without_text_commands(unit).split()).strip("()")
    magnitude, unit = numerals.split_magnitude(unit)
    if re.match(r"per ?cent\b", unit) and not text.endswith("%"):
        text += "%"
    return _Quantity(text, magnitude, f"{currency} {unit}".strip())


def _with_unit_letter(quantity: _Quantity) -> _Quantity:
    """Read `19m` as 19 metres."""
    letter = _UNIT_LETTER.search(quantity.text)
    if not letter or not numerals.read_number(quantity.text[: letter.start()]):
        return quantity
    return replace(quantity, text=quantity.text[: letter.start()], unit=f"{letter[0]} {quantity.unit}")


def _with_magnitude_letter(quantity: _Quantity) -> _Quantity:
    """Read `5k` as 5,000."""
    if re.fullmatch(r"[\d.,]+[kKMB]", quantity.text):
        return replace(quantity, text=quantity.text[:-1], magnitude=Fraction(_MAGNITUDE_LETTERS[quantity.text[-1]]))
    return quantity


def _stated_unit(quantity: _Quantity) -> str:
    return "%" if quantity.text.endswith("%") else quantity.unit


def _is_second_candidate(rival: Answer, candidate: _Quantity) -> bool:
    """Whether it is another value, as in "5 or six", and not the same one again, as in "120 minutes, or 2 hours"."""
    other = _read(rival)
    in_words = numerals.read_words(rival.text)
    number = in_words.times(other.magnitude) if in_words else other.number
    if not number or not candidate.number or units.differ(candidate.unit, other.unit):
        return False
    return not numerals.is_restatement(candidate.number, number)


def _result(text: str, wants_fraction: bool) -> str:
    """The side of `12 + 7 = 19` or `x = 1/3 ≈ 0.33` that is the result."""
    sides = [side.strip() for side in _EQUALS.split(text)]
    if len(sides) == 1 or answers.count_parts(text) > 1:
        return text
    is_approximation = "≈" in text or "\\approx" in text
    result_comes_first = answers.is_arithmetic(sides[-1]) or (wants_fraction and is_approximation)
    return sides[-2] if result_comes_first and numerals.read_number(sides[-2]) else sides[-1]


def _are_phrases(reference: str, candidate: str) -> bool:
    """Whether neither has a sign of mathematics, and one has a word."""
    text = latex.without_text_commands(f"{reference} , {candidate}")
    if re.search(r"[\\^_+*/=<>{}\[\]!|]|(?<![^\W\d_])-|-(?![^\W\d_]{2})", text):
        return False
    tokens = re.findall(rf"(?<!\w){_LETTERS}+(?!\w)", _MATH_WORDS.sub("", text))
    if _WORDS.fullmatch(reference) or _WORDS.fullmatch(candidate):
        return True
    return any(_WORDS.fullmatch(token) for token in tokens)


def _phrases(text: str) -> list[str]:
    """The items of a list in any order, each without case, spaces or punctuation."""
    items = re.split(r",(?: and\b)?|\band\b", latex.without_text_commands(text).casefold())
    return sorted(re.sub(r"\W", "", item) for item in items)
