"""Plain text and tables for standard output."""

import sys
from collections.abc import Sequence

from qarl.text import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *figures in rows:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def show(*paragraphs: str) -> None:
    """Print, spelling out what a terminal would obey and what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable("\n\n".join(paragraphs)).encode(encoding, "backslashreplace").decode(encoding))


def describe_difference(mean: float, interval: Sequence[float], in_accuracy: bool) -> str:
    """A paired difference, and whether it can be told from noise."""
    low, high = interval
    verdict = "within noise" if low <= 0 <= high else "more than noise"
    if in_accuracy:
        return f"{100 * mean:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f}), {verdict}"
    return f"{mean:+.3f} in mean reward (95% interval {low:+.3f} to {high:+.3f}), {verdict}"
