"""Notice evaluation problems that are also in the training data."""

import logging
from collections.abc import Iterator, Mapping

from qarl.data.held_out import words_of
from qarl.data.loading import ProblemSet

log = logging.getLogger(__name__)

_OPENING = 12
"""A question of at least this many words and signs is also recognised inside a longer prompt."""


def warn_of_overlap(training: ProblemSet, evaluation: Mapping[str, ProblemSet]) -> dict[str, int]:
    """Count each set's problems that are also trained on, whatever their case, spacing or added instructions."""
    counts = {}
    seen = {words_of(problem) for problem in training} if evaluation else set()
    for name, problems in evaluation.items():
        questions = [words_of(problem) for problem in problems]
        held = set(questions)
        leaked = (
            (held & seen) | {inner for inner, _ in _within(held, seen)} | {outer for _, outer in _within(seen, held)}
        )
        counts[name] = sum(question in leaked for question in questions)
        if counts[name]:
            log.warning(
                "%d of the %d evaluation problems in %s also occur in the training data, so its accuracy will flatter.",
                *(counts[name], len(problems), name),
            )
    return counts


def _within(inners: set[str], outers: set[str]) -> Iterator[tuple[str, str]]:
    """The pairs of a question and a longer prompt that holds it."""
    # By opening and then by length, so that many questions with the same opening cost a few look-ups, not one each.
    lengths: dict[tuple[str, ...], set[int]] = {}
    for inner in inners:
        words = inner.split(" ")
        if len(words) >= _OPENING:
            lengths.setdefault(tuple(words[:_OPENING]), set()).add(len(words))
    for outer in outers if lengths else ():
        words = outer.split(" ")
        for start, opening in enumerate(zip(*(words[skip:] for skip in range(_OPENING)), strict=False)):
            for length in lengths.get(opening, ()):
                if (inner := " ".join(words[start : start + length])) in inners:
                    yield inner, outer
