"""The math grader: numbers and words are compared here, and formulas are left to math-verify."""

import re
from dataclasses import replace
from fractions import Fraction

from qarl.rewards import answers, latex, numerals, thinking, units
from qarl.rewards.answers import Answer
from qarl.rewards.choices import grade_choice, reference_letters
from qarl.rewards.formulas import Comparison
from qarl.rewards.quantities import Quantity, read_quantity, with_magnitude_letter, with_unit_letter

MAX_ANSWER_LENGTH = 2000
"""Longer text is no one's answer, and the limit bounds the time of every pattern below."""

Verdict = bool | Comparison | None
"""Right or wrong; or what a worker must compare to find out; or None for a response with no answer."""

_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_LETTERS = r"[^\W\d_]"
# Two letters are a product such as xy, unless they spell a common word, or another word follows.
_COMMON_PAIR = r"[A-Za-z]o|[Oo][a-z]|i[fnst]|[bhmw]e|u[ps]"
_NAME_WITH_DIGITS = r"(?!sqrt|log|ln|sin|cos|tan)[A-Za-z]+\d[A-Za-z\d]*"  # Such as CO2.
_FIRST_WORD = rf"{_NAME_WITH_DIGITS}|{_LETTERS}{{3,}}|{_COMMON_PAIR}|(?!ln |pi ){_LETTERS}{{1,2}}(?= {_LETTERS}{{2}})"
_WORDS = re.compile(rf"(?:{_FIRST_WORD})(?:[ '-]{_LETTERS}+)*")
_MATH_WORDS = re.compile(r"\b(?:a?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp|sqrt|pi|inf|infinity|oo|mod|and|or)\b")


def grade_math(response: str, answer: str) -> Verdict:
    """Compare a response's final answer with the reference, which may be a worked solution."""
    boxed = latex.last_box(answer)
    answer = answer.rpartition("####")[2] if boxed is None else boxed
    if len(answer) > MAX_ANSWER_LENGTH:
        answer = ""
    reference = read_quantity(Answer(answer.replace("$,$", ", ")))
    if re.fullmatch(r"\(?[A-J]\)?", reference.text):
        return grade_choice(response, reference.text)

    verdict = _grade_value(response, reference)
    # The reference may also be options: several, as in "BD", or one with its text, as in "C. 12".
    letters = reference_letters(answer)
    label = re.fullmatch(r"\(?[A-J][.):] *(?!.*\b[A-J][.):] )(.+)", latex.without_text_commands(answer).strip())
    if verdict is True or not letters:
        return verdict
    if len(letters) > 1 and not _may_be_a_ranking(reference.text):
        choice = grade_choice(response, answer)
        return verdict if choice is None else choice
    if label:
        choice = grade_choice(response, answer)
        return _grade_value(response, read_quantity(Answer(label[1]))) if choice is None else choice
    return verdict


def _may_be_a_ranking(reference: str) -> bool:
    """Right options are a selection in alphabetical order, such as ABD. CBAD and ABCD may be rankings."""
    is_selection = list(reference) == sorted(reference) and not "ABCDEFGHIJ".startswith(reference)
    return bool(re.fullmatch("[A-J]{3,}", reference)) and not is_selection


def _grade_value(response: str, reference: Quantity) -> Verdict:
    is_words = bool(_WORDS.fullmatch(reference.text))
    found = answers.final_answer(response, answers.count_parts(reference.text), is_words)
    if found is None:
        # The response may be the reference itself, in a form that is not recognized as an answer.
        text = thinking.conclusion(response)
        is_copy = reference.text and len(text) <= MAX_ANSWER_LENGTH and read_quantity(Answer(text)) == reference
        return True if is_copy else None
    if not reference.text or len(found.text) > MAX_ANSWER_LENGTH:
        return False

    candidate = read_quantity(found)
    if f"{candidate.text} {candidate.unit}" == reference.formula:
        candidate = reference  # The reference ends in a letter that may be a unit, as in "5 M".
    if found.is_boxed and reference.magnitude == 1 and read_quantity(Answer(found.text)).formula == reference.text:
        # In "\boxed{2.2} million tons", the question has asked for millions.
        candidate = replace(candidate, magnitude=Fraction(1))
    if " " in reference.text or with_unit_letter(candidate).unit:
        # A reference of "6m" is algebra, unless the response has a unit too.
        reference = with_unit_letter(reference)
    if reference.number is not None:
        wants_fraction = "/" in reference.text or "frac" in reference.text
        candidate = replace(candidate, text=_result(candidate.text, wants_fraction))
        candidate = with_unit_letter(with_magnitude_letter(candidate))
    if units.differ(reference.stated_unit, candidate.stated_unit):
        return False
    verdict = _compare(reference, candidate)
    rival = found.rival or (answers.rival_within(found.text) if candidate.number else None)
    rival_verdict = _is_the_same_value(rival, candidate, found.is_boxed) if rival else True
    return rival_verdict if verdict is True or rival_verdict is False else verdict


def _compare(reference: Quantity, candidate: Quantity) -> Verdict:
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


def _is_the_same_value(rival: Answer, candidate: Quantity, is_boxed: bool) -> Verdict:
    """False of "5 or six". True where a value is only given again, as in "120 minutes, or 2 hours"."""
    other = read_quantity(rival)
    # A box often leaves its unit out.
    is_converted = units.differ(candidate.unit, other.unit) or (is_boxed and other.unit and not candidate.unit)
    if is_converted or not other.number:
        return True
    if candidate.number:
        return numerals.is_restatement(candidate.number, other.number, rival.is_rounded)
    # After a formula, a decimal is its rounded value, but a whole number must equal it.
    is_rounded = rival.is_rounded or other.number.has_decimals or other.number.is_percent
    return is_rounded or Comparison(candidate.formula, other.formula)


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
    return any(map(_WORDS.fullmatch, [reference, candidate, *tokens]))


def _phrases(text: str) -> list[str]:
    """The items of a list in any order, each without case, spaces or punctuation."""
    items = re.split(r",(?: and\b)?|\band\b", latex.without_text_commands(text).casefold())
    return sorted(re.sub(r"\W", "", item) for item in items)
