"""Notice evaluation problems that are also in the training data."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping

from qarl.data.held_out import words_of
from qarl.data.loading import ProblemSet
from qarl.records import Problem

log = logging.getLogger(__name__)

_OPENING = 12
"""A question of at least this many words and signs is also recognised inside a longer prompt."""


def warn_of_overlap(
    training: ProblemSet, evaluation: Mapping[str, ProblemSet], are_games: bool = False
) -> dict[str, int]:
    """Count each set's problems that are also trained on, whatever their case, spacing or added instructions.

    If they `are_games` for an environment, those that share a prompt are told apart by their whole rows.
    """
    if not evaluation:
        return {}
    repeats = Counter(map(words_of, training))
    trained = {question for question, count in repeats.items() if count == 1 or not are_games}
    trained_games = set(map(_whole_row, training)) if are_games else set()
    counts = {}
    for name, problems in evaluation.items():
        questions = list(map(words_of, problems))
        leaked = _also_in(trained, set(questions))
        counts[name] = 0
        for problem, question in zip(problems, questions, strict=True):
            counts[name] += question in leaked or (are_games and _whole_row(problem) in trained_games)
        if counts[name]:
            log.warning(
                "%d of the %d evaluation problems in %s also occur in the training data, so its accuracy will flatter.",
                counts[name],
                len(problems),
                name,
            )
    return counts


def _whole_row(problem: Problem) -> str:
    return json.dumps(problem.columns, sort_keys=True)


def _also_in(trained: set[str], evaluated: set[str]) -> set[str]:
    """The evaluated questions that equal a trained one, are inside one, or hold one."""
    leaked = evaluated & trained
    for question, _ in _contained(evaluated, trained):
        leaked.add(question)
    for _, question in _contained(trained, evaluated):
        leaked.add(question)
    return leaked


def _contained(questions: set[str], prompts: set[str]) -> Iterator[tuple[str, str]]:
    """The pairs of a question and a longer prompt that holds it."""
    # Indexed by opening and then by length, so that many questions with the
    # same opening cost only a few look-ups.
    lengths_by_opening: dict[tuple[str, ...], set[int]] = {}
    for question in questions:
        words = tuple(question.split(" "))
        if len(words) >= _OPENING:
            lengths_by_opening.setdefault(words[:_OPENING], set()).add(len(words))
    if not lengths_by_opening:
        return
    for prompt in prompts:
        words = tuple(prompt.split(" "))
        for start in range(len(words) - _OPENING + 1):
            opening = words[start : start + _OPENING]
            for length in lengths_by_opening.get(opening, ()):
                candidate = " ".join(words[start : start + length])
                if candidate in questions:
                    yield candidate, prompt
