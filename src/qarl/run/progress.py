"""Progress on standard error: a bar on a terminal, a plain line per step anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from qarl.distributed.ranks import is_main_rank
from qarl.text import printable

_FIGURES = {"reward/mean": "reward {:.3f}", "response/length": "length {:.0f}", "mismatch/max_abs": "mismatch {:.2g}"}
_SFT_FIGURES = {"loss": "loss {:.3f}", "tokens/trained": "tokens {:.0f}"}


class Progress:
    def __init__(self, steps: int, done: int, console: Console | None) -> None:
        self._steps = steps
        self._done = done
        self._console = console
        self._since = (done, time.monotonic())
        self._time_left = ""
        self._figures = ""
        self._spinner = Spinner("dots", style="cyan")

    def doing(self, activity: str) -> None:
        """Name what the step is busy with, such as "sampling". Only the bar shows it."""
        self._spinner.update(text=Text(printable(activity), style="dim"))

    def update(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Show a finished step. Step 0 is the evaluation before training."""
        self._done = step
        self._estimate_time_left()
        known = {name: value for name, value in metrics.items() if value is not None}
        forms = _FIGURES if known.keys() & _FIGURES else _SFT_FIGURES
        if figures := [form.format(known[name]) for name, form in forms.items() if name in known]:
            self._figures = "  ".join(figures)
            if self._console is None:
                self._print(f"{self._position()}  {self._figures}  {self._time_left}".rstrip())
        for name, value in known.items():
            if name.startswith("eval/") and name.endswith("/loss"):
                data = name.removeprefix("eval/").removesuffix("/loss")
                self._print(f"{self._position()}  loss on {data}: {value:.3f}")
            elif name.startswith("eval/") and name.endswith("/accuracy"):
                data = name.removeprefix("eval/").removesuffix("/accuracy")
                if known.get(f"eval/{data}/graded", True):
                    self._print(f"{self._position()}  accuracy on {data}: {value:.1%}")
                elif (reward := known.get(f"eval/{data}/reward")) is not None:
                    self._print(f"{self._position()}  mean reward on {data}: {reward:.3f}")

    def __rich__(self) -> Group:
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._steps, self._done, width=24, complete_style="cyan")
        row.add_row(Text(self._position()), bar, Text(self._time_left), self._spinner if self._unfinished() else "")
        return Group(row, Text(self._figures))

    def _unfinished(self) -> bool:
        return self._done < self._steps

    def _position(self) -> str:
        return f"step {self._done:>{len(str(self._steps))}}/{self._steps}"

    def _estimate_time_left(self) -> None:
        first, started = self._since
        now = time.monotonic()
        if self._done == first:
            self._since = (first, now)
            return
        seconds = (now - started) / (self._done - first) * (self._steps - self._done)
        self._time_left = f"{_duration(seconds)} left" if self._unfinished() else ""

    def _print(self, line: str) -> None:
        if not is_main_rank():
            return
        if self._console is not None:
            self._console.print(Text(printable(line)))
            return
        # A reader that has gone, as `tee` does on Ctrl-C, must not cost the run its checkpoint.
        with suppress(OSError):
            print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def show_progress(steps: int, done: int = 0) -> Iterator[Progress]:
    """Show a run of `steps` steps, of which earlier processes did `done`."""
    terminal = sys.stderr
    console = Console(file=terminal, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not (is_main_rank() and terminal.isatty() and console.is_interactive):
        yield Progress(steps, done, None)
        return
    progress = Progress(steps, done, console)
    with Live(progress, console=console, redirect_stdout=sys.stdout.isatty()), ExitStack() as undo:
        # Live has replaced sys.stderr with a stream that prints above the bar. Log handlers still hold the old one.
        for handler in _handlers_of(terminal):
            handler.setStream(sys.stderr)
            undo.callback(handler.setStream, terminal)
        yield progress


def _handlers_of(stream: TextIO) -> set[logging.StreamHandler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", [])]
    return {handler for handler in handlers if isinstance(handler, logging.StreamHandler) and handler.stream is stream}


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"
