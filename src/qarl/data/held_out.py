"""`--eval-data held-out`: evaluating on a part of `--data` that training never sees."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Sequence

from qarl.data.messages import question_of
from qarl.errors import QarlError
from qarl.records import Problem

HELD_OUT = "held-out"
# One question in five is held out, and at most 200.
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
    by_hash: dict[bytes, Problem] = {}
    for problem in problems:
        question = words_of(problem).encode(errors="surrogatepass")
        by_hash.setdefault(hashlib.sha256(question).digest(), problem)
    if len(by_hash) < 2:
        raise QarlError(
            f"--data has only one question, so none can be {HELD_OUT}. Add more, or give --eval-data files."
        )
    num_held_out = min(MOST, math.ceil(len(by_hash) / ONE_IN))
    lowest_hashes = sorted(by_hash)[:num_held_out]
    held_out = [by_hash.pop(digest) for digest in lowest_hashes]
    return list(by_hash.values()), held_out
