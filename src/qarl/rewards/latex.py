"""The little LaTeX that graders read by themselves. Each function takes time linear in the length of its text."""

import re

_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\[\\{}]|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${]+)")
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
TEXT_COMMAND = re.compile(r"\\(?:text|math|mbox)(?:bf|rm|it|normal)?\s*\{([^{}]*)\}")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad\b|~|\\displaystyle|\{ ?\}")
# Between digits, ** is Python's power.
_EMPHASIS = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)|`|__")


def box_spans(text: str) -> list[tuple[int, int]]:
    """Where the contents of the closed, outermost boxes start and end."""
    open_braces: list[int | None] = []  # For each, where its contents start if it is a box.
    spans: list[tuple[int, int]] = []
    for brace in _BRACE.finditer(text):
        if brace["box"]:
            open_braces.append(brace.end())
        elif brace[0] == "{":
            open_braces.append(None)
        elif brace[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is None:
                continue
            while spans and spans[-1][0] > start:
                spans.pop()  # That box is inside this one.
            spans.append((start, brace.start()))
    return spans or [box.span(1) for box in _BOX_WITHOUT_BRACES.finditer(text)]


def last_box(text: str) -> str | None:
    spans = box_spans(text)
    return text[slice(*spans[-1])].strip() if spans else None


def without_delimiters(text: str) -> str:
    return _DELIMITER.sub("", text).strip()


def without_emphasis(text: str) -> str:
    """Without Markdown's bold and code marks."""
    return _EMPHASIS.sub("", text)


def with_plain_spaces(text: str) -> str:
    return _SPACING.sub(" ", text)


def without_text_commands(text: str) -> str:
    """`\\text{Evelyn}` becomes `Evelyn`."""
    return TEXT_COMMAND.sub(r"\1", text)
