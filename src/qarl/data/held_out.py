"""`--eval-data held-out`: evaluating on a part of `--data` that training never sees."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import chain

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


def split(problems: Sequence[Problem], keep_repeats: bool = False) -> tuple[list[Problem], list[Problem]]:
    """The first problem of each question, or with `keep_repeats` all, as those to train on and those held out.

    A hash of the question decides, so neither the seed nor the order of the rows does.
    """
    by_hash: dict[bytes, list[Problem]] = {}
    for problem in problems:
        question = words_of(problem).encode(errors="surrogatepass")
        same_question = by_hash.setdefault(hashlib.sha256(question).digest(), [])
        if keep_repeats or not same_question:
            same_question.append(problem)
    if len(by_hash) < 2:
        raise QarlError(
            f"--data has only one question, so none can be {HELD_OUT}. Add more, or give --eval-data files."
        )
    num_held_out = min(MOST, math.ceil(len(by_hash) / ONE_IN))
    lowest_hashes = sorted(by_hash)[:num_held_out]
    held_out = [by_hash.pop(digest) for digest in lowest_hashes]
    return list(chain.from_iterable(by_hash.values())), list(chain.from_iterable(held_out))
