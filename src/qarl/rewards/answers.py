"""Finding a response's final answer. Only text is handled here, in time linear in its length."""

import re

# Without a box, the final answer is sought this close to the end.
_TAIL = 8000

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\[\\{}]|[{}]")
_BARE_BOX = re.compile(r"\\boxed +([^\s${]+)")
_EMPHASIS = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)|`|__")

_NUMBER = (
    r"(?<![A-Za-z])(?:\d++ \d++/\d++|\d{1,3}(?:(?:,|\{,\})\d{3})++(?!\d)(?:\.\d++)?"
    r"|(?:\d++(?:\.\d++)?|(?<![.\w])\.\d++)(?:[eE][-+]?\d++)?)"
)
_GROUP = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,80}+\}){0,80}+\}){0,80}+\}"
_BRACKETS = r"[(\[](?:\\[A-Za-z]++|(?![A-Za-z]{2})[^()\[\]\n]){1,80}+[)\]]"
_ATOM = rf"(?:{_NUMBER}|\\[A-Za-z]++|sqrt|{_GROUP}|{_BRACKETS}|(?<![A-Za-z'])[A-Za-z](?![A-Za-z])|\\?%|[π√°_])"
_TERM = rf"[-+]?(?:\\?[$€£¥₹]-?)?{_ATOM}++"
_OPERATOR = r"(?: ?(?:[+*×·/÷^=≈≤≥]|[<>]=?|\\(?:times|cdot|div|pm|approx|cup|[lg]eq?|neq?)\b) ?| [-x] |[-:])"
# A dollar opens mathematics only if its partner hugs the text and no prose lies between: "$5 and $6" is money.
_INLINE = r"(?<![\\\d])\$(?!\d[\d,.]*+ )(?:[^$\n\\]|\\.){1,500}+(?<! )\$(?!\d)|\$\d[^$\na-z]{0,200}+(?<! )\$(?!\d)"
_ALGEBRA = r"\$\d(?:\\[A-Za-z]++|(?![A-Za-z]{2})[^$\n]){1,200}+(?<! )\$(?!\d)"
_DISPLAY = r"\$\$[^$]{1,1000}+\$\$|\\\((?:(?!\\[()])[\s\S]){1,1000}+\\\)|\\\[(?:(?!\\[\[\]])[\s\S]){1,1000}+\\\]"
_ITEM = re.compile(rf"{_DISPLAY}|{_INLINE}|{_ALGEBRA}|{_TERM}(?:{_OPERATOR}{_TERM})*+")
_HAS_VALUE = re.compile(r"\d|π|\\[A-Za-z]")
_ARITHMETIC = re.compile(r"\(?-?[\d.]++(?:\s*+(?:[-+*×x·÷]|\\times|\\cdot|\\div)\s*+\(?-?[\d.]++\)?)++\s*+=?")
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")

_MARKER = re.compile(
    r"(?:(?P<final>final )?answers?(?: (?P<verb>is|are|would be|will be)\b| ?[:=])"
    r"|答案[是为：:]|####(?= *[-$\d.,/]+\s*$))"
    r"[\s:]*+(?:(?:about|approximately|equal to|exactly|therefore|simply) )?",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBERED_STEP = re.compile(r"(?<=\n)\d+[.)] +\S")
_OR = re.compile(r", ?(?:or )?| or ")
_AND = re.compile(r",? (?:and|or) |, ?")
_SENTENCE_END = re.compile(r"[.!](?:\s|$)|\n")

_LETTER = r"(?:\(([A-Ja-j])\)|([A-J])(?![\w'’])|([a-j])(?=[.)]|\s*$))"
_MARKED_LETTER = re.compile(
    rf"(?i:answer|(?:correct|best|right) (?:option|choice)|答案)(?i: is| would be|是|为)?[\s:：$]*+"
    rf"(?i:option |choice )?{_LETTER}(?P<rest>(?:,| or| and|/) ?\(?[A-HJ]\b| (?!is\b|because|since|as\b)[a-z])?"
)
_LABEL = re.compile(r"^ *\(?([A-J])(?:[.):]|$)", re.MULTILINE)
_LONE_LETTER = re.compile(r"(?<![A-Za-z0-9'’°-])(?![AI] (?!is\b)[a-z])([A-J])(?![A-Za-z0-9'’-])")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it)?\s*\{([^{}]*)\}")


def final_answer(response: str, parts: int = 1, words: bool = False) -> str | None:
    """The last box; or else what follows the last "answer is"; or else the last number or formula.

    `parts` is how many answers the problem has. `words` says that its answer is a word, such as a name.
    """
    text = _conclusion(response)
    found, end = boxes(text)
    tail = _EMPHASIS.sub("", text[end:][-_TAIL:])
    markers = [marker for marker in _MARKER.finditer(tail) if marker["final"] or not found]
    if words and not found:
        return _words(tail, markers)
    items = (_marked(tail, markers[-1], parts) if markers else []) or found or _unmarked(tail)
    if not items or not items[-1].strip():
        return None
    if count_parts(items[-1]) >= parts:
        return items[-1]
    return ", ".join(reversed(list(dict.fromkeys(reversed(items)))[:parts]))


def final_choice(response: str) -> str | None:
    """The capital letter of the option that a response chooses."""
    text = _conclusion(response)
    found, _ = boxes(text)
    if found:
        return option_letter(found[-1])
    text = _DELIMITERS.sub("", _TEXT_COMMAND.sub(r"\1", _EMPHASIS.sub("", text[-_TAIL:]))).strip()
    for match in reversed(list(_MARKED_LETTER.finditer(text))):
        rest = match["rest"] or ""
        if rest[-1:].isupper():
            return None  # "A or B" chooses nothing.
        if not (rest and match[2] in ("A", "I")):
            return (match[1] or match[2] or match[3]).upper()
    labels = _LABEL.findall(text)
    if len(labels) == 1:
        return labels[0]
    letters = _LONE_LETTER.findall(_LABEL.sub("", text))
    return letters[-1] if letters else option_letter(text) if len(text) <= 3 else None


def option_letter(text: str) -> str | None:
    """The letter of `B`, `(b)`, `\\text{(B)}` or `B. Paris`."""
    text = _DELIMITERS.sub("", _TEXT_COMMAND.sub(r"\1", text)).strip()
    match = re.match(r"\(?([A-Ja-j])(?:[.):](?!.{0,6}\([A-J]\))|$)", text)
    return match[1].upper() if match else None


def boxes(text: str) -> tuple[list[str], int]:
    """The contents of the closed, outermost boxes, and where the last one ends."""
    opened: list[int | None] = []
    spans: list[tuple[int, int]] = []
    for match in _BRACES.finditer(text):
        if match["box"] or match[0] == "{":
            opened.append(match.end() if match["box"] else None)
        elif match[0] == "}" and opened and (start := opened.pop()) is not None:
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, match.start()))
    spans = spans or [match.span(1) for match in _BARE_BOX.finditer(text)]
    return [text[start:end].strip() for start, end in spans], spans[-1][1] if spans else 0


def count_parts(answer: str) -> int:
    """How many answers a list such as `1, (2, 3)` holds."""
    depth, parts = 0, 1
    for token in re.findall(r"\\pm|\\,|(?<=\d),(?:\\! ?)?\d{3}(?!\d)|[(\[{,}\])]", answer):
        depth += (token in "([{") - (token in ")]}")
        parts += token == "\\pm" or (token == "," and depth == 0)
    return parts


def is_arithmetic(text: str) -> bool:
    """Whether this is a sum or product of numbers that has not been worked out, as in the question `12 + 7`."""
    return bool(_ARITHMETIC.fullmatch(text.strip()))


def without_delimiters(text: str) -> str:
    return _DELIMITERS.sub("", text).strip()


def _conclusion(response: str) -> str:
    text = response.rpartition("</think>")[2]
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.replace("−", "-").replace("–", "-")


def _marked(text: str, marker: re.Match[str], parts: int) -> list[str]:
    """The list of numbers or formulas directly after a marker. Empty where the marker heads the working instead."""
    items = []
    position = marker.end()
    if _NUMBERED_STEP.match(text, position):
        return []
    while (item := _ITEM.match(text, position)) and item[0] not in ("a", "A", "I"):
        items.append(without_delimiters(item[0]))
        separator = (_AND if parts > 1 else _OR).match(text, item.end())
        if not separator:
            break
        position = separator.end()
    heading = items and not marker["verb"] and not marker["final"] and "=" in items[0]
    return [] if heading else items


def _words(text: str, markers: list[re.Match[str]]) -> str | None:
    if markers:
        return _SENTENCE_END.split(text[markers[-1].end() :], maxsplit=1)[0].strip() or None
    sentence = _SENTENCE_END.split(text.rstrip().rstrip(".!"))[-1]
    return (_TEXT_COMMAND.findall(sentence) or [sentence.rpartition(" is ")[2]])[-1].strip() or None


def _unmarked(text: str) -> list[str]:
    items = [without_delimiters(match[0]) for match in _ITEM.finditer(text)]
    values = [item for item in items if _HAS_VALUE.search(item) and not is_arithmetic(item)]
    return values or [item for item in items[-1:] if re.search(r"[A-Za-z] ?[-+/=] ?[A-Za-z]", item)]
