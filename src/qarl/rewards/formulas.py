"""Comparing two formulas with math-verify. That can run for ever, so only worker processes do it."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

GRADE_SECONDS = 5.0
"""The default time limit of one comparison."""

INEQUALITY = re.compile(r"[<>≤≥≠]|\\(?:[lg]e(?:q|qslant)?|[lg]t|neq?)(?![a-z])")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
_OR = re.compile(r",? ?\\text ?\{ ?or ?\}|,? or |\\(?:cup|lor|vee)\b")
_AND = re.compile(r",? ?\\text ?\{ ?and ?\}|,? and |\\(?:cap|land|wedge)\b|(?<!\\),")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z][^|:<>]{0,20}?(?:\\mid|[|:])(.+)\\\}")


@dataclass(frozen=True)
class Comparison:
    """Two formulas that only math-verify can compare."""

    reference: str
    candidate: str


def load_comparer() -> Callable[[Comparison], bool]:
    """Import math-verify, which takes seconds, and return the function that compares."""
    # It warns that its own time limits are off. They need the main thread, and cannot stop a huge power.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _compare(Comparison(r"\sqrt{8} x", r"2 x \sqrt{2}"))  # The parser builds its tables on first use.
    return _compare


def _compare(pair: Comparison) -> bool:
    from math_verify import verify

    reference, candidate = _parse(pair.reference), _parse(pair.candidate)
    if verify(reference, candidate, timeout_seconds=None):
        has_percent = "%" in pair.reference + pair.candidate
        return has_percent or not _far_apart(reference[0], candidate[0])
    reference_set, candidate_set = _solution_set(pair.reference), _solution_set(pair.candidate)
    if reference_set is None and candidate_set is None:
        return False
    if reference_set is not None and candidate_set is not None and not _SET_BUILDER.search(pair.reference):
        return False  # As sets, `y < 3` would equal `x < 3`.
    # An inequality may be the same set as an interval, or as another inequality.
    return verify(
        reference if reference_set is None else reference_set,
        candidate if candidate_set is None else candidate_set,
        timeout_seconds=None,
    )


def _parse(text: str) -> list[Any]:
    """math-verify's readings of the text: a sympy object if it has one, and then a string."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    # Its removal of units is off: its list holds single letters, which would make `x + c` equal to `x + d`.
    rules = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = LatexExtractionConfig(normalization_config=rules)
    text = _E_NOTATION.sub(r"\1 \\times 10^{\2}", text)
    return parse(f"$${text}$$", [config], extraction_mode="first_match", parsing_timeout=0)


def _solution_set(text: str) -> Any:
    """The set that solved inequalities in one variable describe, such as `x < 1 or 2 < x < 3`. Otherwise None.

    math-verify's `allow_set_relation_comp` would also solve `2x + 3 < 7`, and so pay for a copy of the question.
    """
    import sympy

    if not INEQUALITY.search(text):
        return None
    text = _SET_BUILDER.sub(r"\1", text)
    alternatives, variables = [], set()
    for alternative in _OR.split(text):
        relations: list[Any] = []
        for condition in _AND.split(alternative):
            parsed = next(iter(_parse(condition)), None)
            relations += parsed.args if isinstance(parsed, sympy.And) else [parsed]
        if not all(map(_is_solved, relations)):
            return None
        variables |= sympy.Tuple(*relations).free_symbols
        sets = [relation.as_set() for relation in relations]
        common = sympy.Intersection(*sets)
        # A comma means "and" in `x > 1, x < 3`, but "or" in `x < 1, x > 3`.
        alternatives += sets if common.is_empty and "," in alternative else [common]
    return sympy.Union(*alternatives) if len(variables) == 1 else None


def _is_solved(relation: Any) -> bool:
    """Whether it has a bare variable on one side and a number on the other."""
    if not getattr(relation, "is_Relational", False):
        return False
    left, right = relation.args
    return bool((left.is_Symbol and right.is_number) or (left.is_number and right.is_Symbol))


def _far_apart(reference: Any, candidate: Any) -> bool:
    """Whether two numbers differ in their first five figures. math-verify takes all tiny numbers to be equal."""
    # Of an equation such as x = 2, the right side counts.
    reference, candidate = getattr(reference, "rhs", reference), getattr(candidate, "rhs", candidate)
    if not (getattr(reference, "is_number", False) and getattr(candidate, "is_number", False)):
        return False
    expected, given = reference.evalf(30), candidate.evalf(30)
    if not (expected.is_finite and given.is_finite):
        return False
    are_both_zero = max(abs(expected), abs(given)) <= 1e-100
    return not are_both_zero and bool(abs(expected - given) > 1e-5 * abs(expected))
