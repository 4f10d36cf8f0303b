"""`--eval-data held-out`: evaluating on a part of `--data` that training never sees."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

from qarl.data.messages import question_of
from qarl.errors import QarlError
from qarl.records import Problem

HELD_OUT = "held-out"
ONE_IN = 5
MOST = 200


def words_of(problem: Problem) -> str:
    """A problem's question, without what case and spacing add to it."""
    text = unicodedata.normalize("NFKC", question_of(problem.prompt)).casefold()
    return " ".join(re.findall(r"\w+|\S", text))


def split(problems: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    """The first problem of each question, as those to train on and those held out.

    A hash of the question decides, so neither the seed nor the order of the rows does.
    """
    distinct: dict[bytes, Problem] = {}
    for problem in problems:
        distinct.setdefault(hashlib.sha256(words_of(problem).encode(errors="surrogatepass")).digest(), problem)
    if len(distinct) < 2:
        raise QarlError(
            f"--data has only one question, so none can be {HELD_OUT}. Add more, or give --eval-data files."
        )
    chosen = sorted(distinct)[: min(MOST, -(-len(distinct) // ONE_IN))]
    held_out = [distinct.pop(key) for key in chosen]
    return list(distinct.values()), held_out
