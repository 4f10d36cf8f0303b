"""Finding a response's final answer. Only text is handled here, in time linear in its length.

The patterns use possessive quantifiers (`++`, `*+`) and bounded repeats, so that no response makes them backtrack.
"""

import re
from dataclasses import dataclass, replace

from qarl.rewards import latex, numerals, thinking, units
from qarl.rewards.formulas import INEQUALITY

TAIL_LENGTH = 8000
"""Without a box, the final answer is sought within this many characters of the end."""

# An expression in running text is terms joined by operators. A term is atoms side by side, as in 2\sqrt{3}.
_MIXED_NUMBER = r"\d++ \d++/\d++"
_WITH_SEPARATORS = r"\d{1,3}(?:(?:,|\{,\})\d{3})++(?!\d)(?:\.\d++)?"
_DECIMAL = r"(?:\d++(?:\.\d++)?|(?<![.\w])\.\d++)(?:[eE][-+]?\d++)?"
_NUMBER = rf"(?<![A-Za-z])(?:{_MIXED_NUMBER}|{_WITH_SEPARATORS}|{_DECIMAL})"
_BRACES = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,80}+\}){0,80}+\}){0,80}+\}"  # Up to three deep.
_BRACKETS = r"[(\[](?:\\[A-Za-z]++|(?![A-Za-z]{2})[^()\[\]\n]){1,80}+[)\]]"  # With no word inside.
_VARIABLE = r"(?<![A-Za-z'])[A-Za-z](?![A-Za-z]|\.[Mm]\b)"  # Not the start of a.m. or p.m.
_ATOM = rf"(?:{_NUMBER}|\\[A-Za-z]++|sqrt|{_BRACES}|{_BRACKETS}|{_VARIABLE}|\\?%|[π√°_∞])"
_TERM = rf"[-+]?(?:\\?[$€£¥₹]-?)?{_ATOM}++"
_OPERATOR = r"(?: ?(?:[+*×·/÷^=≈≤≥∪]|[<>]=?|\\(?:times|cdot|div|pm|approx|cup|[lg]eq?|neq?)\b) ?| [-x] |[-:])"
_BARE_EXPRESSION = rf"{_TERM}(?:{_OPERATOR}{_TERM})*+"
# A dollar sign opens mathematics only if its partner hugs the text and no prose lies between: "$5 and $6" is money.
_INLINE_MATH = (
    r"(?<![\\\d])\$(?!\d[\d,.]*+ )(?:[^$\n\\]|\\.){1,500}+(?<! )\$(?!\d)"
    r"|\$\d[^$\na-z]{0,200}+(?<! )\$(?!\d)"
    r"|\$\d(?:\\[A-Za-z]++|(?![A-Za-z]{2})[^$\n]){1,200}+(?<! )\$(?!\d)"
)
_DISPLAY_MATH = (
    r"\$\$[^$]{1,1000}+\$\$"
    r"|\\\((?:(?!\\[()])[\s\S]){1,1000}+\\\)"
    r"|\\\[(?:(?!\\[\[\]])[\s\S]){1,1000}+\\\]"
)
_EXPRESSION = re.compile(rf"{_DISPLAY_MATH}|{_INLINE_MATH}|{_BARE_EXPRESSION}")
_HAS_VALUE = re.compile(r"\d|π|\\[A-Za-z]")
_ALGEBRA = re.compile(r"[A-Za-z] ?[-+/=] ?[A-Za-z]")
_ARITHMETIC = re.compile(r"\(?-?[\d.]++(?:\s*+(?:[-+*×x·÷]|\\times|\\cdot|\\div)\s*+\(?-?[\d.]++\)?)++\s*+=?")

_MARKER = re.compile(
    r"""
    (?: (?P<final>final\ )? answers? (?: \ (?P<verb>is|are|would\ be|will\ be)\b | \ ?[:=] )
      | 答案[是为：:]
      | \#\#\#\# (?= \ *[-$\d.,/]+\s*$ )
    )
    [\s:]*+ (?: (?:about|approximately|equal\ to|exactly|therefore|simply) \  )?
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NUMBERED_STEP = re.compile(r"(?<=\n)\d+[.)] +\S")
_OR = re.compile(r", ?(?:or )?| or ")
_AND = re.compile(r",? (?:and|or) |, ?")
_SPELLED_OUT = re.compile(rf"{numerals.IN_WORDS}(?=[.!]|\s*$)")
_SENTENCE_END = re.compile(r"[.!](?:\s|$)|\n")

# What may follow a number as its magnitude and unit: "million dollars", "km/h", "p.m.", "miles an hour".
_UNIT_WORD = (
    rf"(?:[ap]\.m\b\.?|an?(?= (?:second|minute|hour|day|week|month|year)\b)|in(?=\^|[²³]|\.?$)|(?:sq|cu)\."
    rf"|(?!(?:{units.FUNCTION_WORDS}|[a-z]{{3,}}ly)\b)[^\W\d_]{{1,20}}+|°[CF]?|¢)(?:\^\{{?-?\d\}}?)?"
)
_TIME_OF_DAY = r" (?:o'clock )?in the (?:morning|afternoon|evening)"
_UNIT = re.compile(rf"(?i:{_TIME_OF_DAY}|(?: \(|[ -])?{_UNIT_WORD}(?:[ /-]{_UNIT_WORD}){{0,4}})?")
_SMALLER_UNIT = re.compile(r",?(?: and)? \d+ (?:min|sec|inch|in\b|oz|ounce|cent|cm|month)[a-z]*")

# A second candidate: "5 or six", "5, but it could be 6", "5. No, six". It must end its clause, unlike "or one of them".
_HEDGE = (
    r"or|and/or|vs\.?|versus|maybe|perhaps|possibly|probably|alternatively|actually|rather|otherwise|"
    r"wait|no,|if not|could|might|may"
)
_HEDGE_FILLER = r"but|and|though|else|it|it's|is|be|also|even|well|equally|instead|I think|I mean"
HEDGING = (
    rf"(?i:[\s,;.?!(-]{{1,4}}(?:(?:{_HEDGE_FILLER})[ ,]{{1,2}}){{0,3}}"
    rf"(?:{_HEDGE})[ ,]{{1,2}}(?:(?:{_HEDGE}|{_HEDGE_FILLER})[ ,]{{1,2}}){{0,4}})"
)
_RIVAL = re.compile(
    rf"(?:{HEDGING}| {{1,2}}to | {{1,2}}and |, (?={numerals.IN_WORDS},? or )|/(?=[a-z]))"
    r"(?P<rounded>(?:about|approximately|around|roughly|nearly) )?"
    rf"(?P<value>{numerals.IN_WORDS}|none|nothing|-?[$€£¥₹]?(?:\d++/\d++|{_NUMBER})%?)"
    rf"(?! (?:decimal|significant|d\.?p|s\.?f))(?P<unit>{_UNIT.pattern})"
    r"(?= ?(?:[.,;!?)\n]|$|or\b|if\b|I\b|depending|too\b|instead|as well|because|since|in total|in all))"
)
_RIVAL_BEFORE = re.compile(rf"(?P<value>{numerals.IN_WORDS})(?P<unit>)(?<!half),? or (?:maybe |perhaps |possibly )?$")
_BOX_CLOSING = re.compile(r"\}?(?:\$\$?|\s?\\[)\]])?")


@dataclass(frozen=True)
class Answer:
    text: str
    """A number, a formula or words, without the delimiters of mathematics."""
    unit: str = ""
    """The words that follow it in the sentence, if they could be a magnitude or a unit."""
    rival: "Answer | None" = None
    """Another number that the response offers beside it."""
    is_boxed: bool = False
    is_rounded: bool = False
    """It follows a word such as "about"."""


def final_answer(response: str, parts: int = 1, words: bool = False) -> Answer | None:
    """The last box; or else what follows the last "answer is"; or else the last number or formula.

    `parts` is how many answers the problem has. `words` says that its answer is a word, such as a name.
    """
    text = thinking.conclusion(response).replace("−", "-").replace("–", "-")
    spans = latex.box_spans(text)
    boxed = [text[start:end].strip() for start, end in spans]
    end_of_boxes = spans[-1][1] if spans else 0
    tail = latex.without_emphasis(text[end_of_boxes:][-TAIL_LENGTH:])
    # Only "the final answer is" overrules a box before it.
    markers = [marker for marker in _MARKER.finditer(tail) if marker["final"] or not boxed]
    if words and not boxed:
        return _answer_in_words(tail, markers)

    marked = _after_marker(tail, markers[-1], parts) if markers else []
    if boxed and not marked:
        after_box = latex.without_emphasis(text[end_of_boxes : end_of_boxes + 200])
        answer = _answer(boxed, parts, "", _BOX_CLOSING.sub("", after_box, count=1))
        return replace(answer, is_boxed=True) if answer else None
    if markers and (spelled := _SPELLED_OUT.match(tail, markers[-1].end())) and " and " not in spelled[0]:
        return Answer(str(numerals.value_of_words(spelled[0])))
    found = marked or _unmarked(tail)
    if not found:
        return None
    last = found[-1]
    if len(found) > 1 and _are_one_condition(found[-2], last):
        return Answer(latex.without_delimiters(tail[found[-2].start() : last.end()]))
    candidates = [with_currency(match[0]) for match in found]
    return _answer(candidates, parts, tail[: last.start()][-100:], tail[last.end() :][:200])


def count_parts(answer: str) -> int:
    """How many answers a list such as `1, (2, 3)` holds. `\\pm` makes two."""
    # Thin spaces and thousands separators are matched only so that their commas are passed over.
    tokens = re.findall(r"\\pm|\\,|(?<=\d),(?:\\! ?)?\d{3}(?!\d)|[(\[{,}\])]", answer)
    depth, parts = 0, 1
    for token in tokens:
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        elif token == "\\pm" or (token == "," and depth == 0):
            parts += 1
    return parts


def is_arithmetic(text: str) -> bool:
    """Whether this is a sum or product of numbers that has not been worked out, as in the question `12 + 7`."""
    return bool(_ARITHMETIC.fullmatch(text.strip()))


def rival_within(text: str) -> Answer | None:
    """A second candidate inside a box, where it could pass for a unit: `8 \\text{ or nine}`."""
    return _as_answer(_RIVAL.search(latex.without_text_commands(text)))


def with_currency(text: str) -> str:
    """Without the delimiters of mathematics. A dollar sign that has no partner is money, and stays as `\\$`."""
    if text.count("$") == 1:
        text = re.sub(r"(?<!\\)\$(?=-?\d)", r"\\$", text)
    return latex.without_delimiters(text)


def _answer(candidates: list[str], parts: int, before: str, after: str) -> Answer | None:
    """The last candidate, or as many of the last as the problem has parts. `before` and `after` surround the last."""
    if not candidates[-1].strip():
        return None
    if count_parts(candidates[-1]) < parts:
        distinct_from_last = list(dict.fromkeys(reversed(candidates)))
        return Answer(", ".join(reversed(distinct_from_last[:parts])))

    after = re.sub(r"(?<=\s)\\\(|\\\)|(?<=\d)\$|\$(?=\d+\$)", "", latex.with_plain_spaces(after))
    after = re.sub("  +", " ", latex.without_text_commands(after))
    unit = _UNIT.match(after)
    assert unit, "the pattern matches the empty text"
    if unit[0] and (rest := _SMALLER_UNIT.match(after, unit.end())):
        return Answer(candidates[-1] + after[: rest.end()])  # As in "2 hours 30 minutes".
    rival = _RIVAL.match(after, unit.end()) or _RIVAL_BEFORE.search(before)
    return Answer(candidates[-1], unit[0], _as_answer(rival))


def _as_answer(rival: re.Match[str] | None) -> Answer | None:
    if rival is None:
        return None
    value = rival["value"]
    in_digits = str(numerals.value_of_words(value)) if value[0].isalpha() else with_currency(value)
    return Answer(in_digits, rival["unit"], is_rounded=bool(rival.groupdict().get("rounded")))


def _after_marker(text: str, marker: re.Match[str], parts: int) -> list[re.Match[str]]:
    """The list of expressions directly after a marker. Empty where the marker heads the working instead."""
    position = marker.end()
    if _NUMBERED_STEP.match(text, position):
        return []
    separator_pattern = _AND if parts > 1 else _OR
    expressions = []
    while (expression := _EXPRESSION.match(text, position)) and expression[0] not in ("a", "A", "I"):
        expressions.append(expression)
        is_inequality = INEQUALITY.search(expression[0])
        separator = (_AND if is_inequality else separator_pattern).match(text, expression.end())
        if not separator:
            break
        position = separator.end()
    # "Answer: 16 - 3 = 13. Then ..." is the start of a worked solution.
    is_heading = expressions and not marker["verb"] and not marker["final"] and "=" in expressions[0][0]
    return [] if is_heading else expressions


def _unmarked(text: str) -> list[re.Match[str]]:
    """The expressions that have a value. Failing that the last one, if it is algebra."""
    expressions = list(_EXPRESSION.finditer(text))
    values = []
    for expression in expressions:
        content = latex.without_delimiters(expression[0])
        if _HAS_VALUE.search(content) and not is_arithmetic(content):
            values.append(expression)
    if not values and expressions and _ALGEBRA.search(latex.without_delimiters(expressions[-1][0])):
        return expressions[-1:]
    return values


def _are_one_condition(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether two expressions are the halves of an answer such as "x < 1 or x > 3"."""
    between = first.string[first.end() : second.start()]
    is_joined = between.lstrip(",") in (" or ", " and ")
    return is_joined and bool(INEQUALITY.search(first[0]) and INEQUALITY.search(second[0]))


def _answer_in_words(text: str, markers: list[re.Match[str]]) -> Answer | None:
    """The rest of the sentence after the last marker, or else the end of the last sentence."""
    if markers:
        words = _SENTENCE_END.split(text[markers[-1].end() :], maxsplit=1)[0]
    else:
        sentence = _SENTENCE_END.split(text.rstrip().rstrip(".!"))[-1]
        in_text_commands = latex.TEXT_COMMAND.findall(sentence)
        words = in_text_commands[-1] if in_text_commands else sentence.rpartition(" is ")[2]
    return Answer(words.strip()) if words.strip() else None
