"""qarl's notes and warnings, on standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from qarl.distributed.ranks import is_main_rank
from qarl.text import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


@contextmanager
def notes_shown(unless_configured: bool = False) -> Iterator[None]:
    """With `unless_configured`, a program that has set up logging keeps its own handlers and levels."""
    logger = logging.getLogger("qarl")
    if unless_configured and (logger.hasHandlers() or logger.level):
        yield
        return
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main_rank() else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
