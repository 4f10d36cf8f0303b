"""Notes of the rules that read data otherwise than qarl 0.1.0 did.

A run stores only a hash of its problems. These notes tell a change in the reading from a change in the data, so that
an older run can resume. A rule that changes a prompt, an answer, a column or which rows are kept must leave one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_notes: ContextVar[list[str] | None] = ContextVar("new_readings", default=None)


def note_new_reading(sentence: str) -> None:
    notes = _notes.get()
    if notes is not None and sentence not in notes:
        notes.append(sentence)


@contextmanager
def collect_new_readings() -> Iterator[list[str]]:
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
