"""The choice grader: which of the options A to J a response chooses."""

import re

from qarl.rewards import latex, thinking
from qarl.rewards.answers import HEDGING, TAIL_LENGTH

Letters = frozenset[str]

# A capital on its own. "A" and "I" before a word are the article and the pronoun, as in "A river" and "I think".
_CAPITAL = r"(?<![A-Za-z0-9'’°-])(?![AI] (?!(?:is|or|vs|versus|and|because|since|as)\b)[a-z])[A-J](?![A-Za-z0-9'’]|-\w)"
_SMALL = r"(?<![\w'’.\\])[a-j](?=\)|\.(?!\w)|\s*$|(?:,| or| and|/) ?\(?[a-j]\b)"
_OPTION = rf"(?i:options? |choices? )?\(?(?P<letter>{_CAPITAL}|{_SMALL})\)?"
_FIRST_OPTION = re.compile(_OPTION)
_LONE_CAPITAL = re.compile(_CAPITAL)
# The text of an option may stand between two letters, as in "A) Rome or B) Paris", unless it argues or names a letter.
_OPTION_TEXT = r"(?:[.:]? (?:(?!\b(?:[A-J]|not|neither|than|both|because|since|but|so)\b)(?!\. )[^\n]){1,40}?)"
_LABEL_AHEAD = r"(?=(?i:option |choice )?\(?[A-J](?:\)|[.:] \S| \(| - ))"
_NEXT_OPTION = re.compile(
    rf"(?:(?P<hedge>{HEDGING}| ?[/|] ?|或者?)|,? and |[,;、] ?| ?[&和] ?| |(?<=\))"
    rf"|{_OPTION_TEXT}(?:(?P<hedge_after_text>{HEDGING})|,? and |[,;] ){_LABEL_AHEAD}){_OPTION}"
)
_REJECTED_AFTER = re.compile(r" (?:(?:is|are|was|were) (?:both )?(?:not|too|wrong|incorrect|false)|fail|do(?:es)?n)")
_SINGULAR_VERB = re.compile(r" (?:is|was|would|does)\b")
_REJECTED_BEFORE = re.compile(r"\b(?:not|nor|neither|than) (?:option |choice )?\(?$")
_JOINED_LETTERS = re.compile(r"[A-J]{2,10}(?![\w'’-])")

_MARKER = re.compile(
    r"(?P<final>final )?(?:answers?|(?:correct|best|right) (?:option|choice)s?|答案)"
    r"(?: is| are| would be|是|为)?[\s:：]*+(?:either |both )?",
    re.IGNORECASE,
)
_LABEL = re.compile(r"^ *\(?([A-J])(?:[.):]|$)", re.MULTILINE)
_LABELLED_TEXT = re.compile(r"\(?([A-Ja-j])(?:[.):]|$)(?!.{0,6}\([A-J]\))")
_NAMED_OPTION = re.compile(r"(?i:option|choice) \(?[A-J]\b|\([A-J]\)")
_FORMULA_GOES_ON = re.compile(r" ?[-+] ?[A-Za-z]\b| ?[+*^_=<>\\]|[(\[]|-\d")
_BETWEEN_BOXES = re.compile(r"\}[$\\)\s]*(?:,|,? ?and|,? ?or(?: maybe| perhaps| possibly)?|/)[$\\(\s]*boxed\{")
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{?\s*")


def grade_choice(response: str, answer: str) -> bool | None:
    """Whether the response chooses exactly the reference's letters. None if it chooses nothing, or hedges."""
    reference = reference_letters(answer)
    chosen = final_choice(response, several=len(reference) > 1)
    return chosen == reference if chosen else None


def reference_letters(answer: str) -> Letters:
    """The letters of `B`, `(b)`, `\\text{(B)}`, `B. Paris`, `BD` or `B, D`. Empty for any other reference."""
    text = _plain(answer).strip()
    if re.fullmatch(r"\(?[A-J]\)?(?:(?:,? and |[,;] ?| )?\(?[A-J]\)?){1,9}", text):
        letters = re.findall("[A-J]", text)
        return frozenset(letters) if len(set(letters)) == len(letters) else frozenset()
    label = _LABELLED_TEXT.match(text)
    return frozenset(label[1].upper()) if label else frozenset()


def final_choice(response: str, several: bool = False) -> Letters:
    """The letters in the last box; or else after the last "answer is"; or else the last that stand alone.

    `several` says that the problem has more than one right option.
    """
    text = thinking.conclusion(response)
    if spans := latex.box_spans(text):
        return _choice_with_boxes(text, spans)
    text = _plain(text[-TAIL_LENGTH:]).strip()
    labels = list(_LABEL.finditer(text))

    start = _after_last_marker(text)
    if several:
        # The options may be listed one on each line.
        listed = [label[1] for label in labels if label.end() > (start or 0)]
        if len(listed) > 1 and (start is None or _LABELLED_TEXT.match(text, start)):
            return _options_at(text, start or labels[0].start(1))[0] | frozenset(listed)
    if start is not None:
        return _options_at(text, start)[0]
    if len(labels) == 1:
        return _options_at(text, labels[0].start(1))[0]
    if _JOINED_LETTERS.fullmatch(text.rstrip(".")) or _FIRST_OPTION.fullmatch(text.rstrip(".")):
        return _options_at(text, 0)[0]
    return _last_options(_LABEL.sub("", text))


def _choice_with_boxes(text: str, spans: list[tuple[int, int]]) -> Letters:
    start, end = spans[-1]
    box = _plain(text[start:end])
    after_box = _plain(text[end:][-TAIL_LENGTH:])
    if (position := _after_last_marker(after_box, only_final=True)) is not None:
        return _options_at(after_box, position)[0]

    option = _FIRST_OPTION.match(box)
    if _JOINED_LETTERS.fullmatch(box) or (option and not _FORMULA_GOES_ON.match(box, option.end("letter"))):
        # The list may start in earlier boxes, and go on after this one: "\boxed{A} or \boxed{B} or C".
        for earlier_start, earlier_end in reversed(spans[-10:-1]):
            if not _BETWEEN_BOXES.fullmatch(text[earlier_end:start]):
                break
            start = earlier_start
        unboxed = _BOX_OPENING.sub("", _plain(text[start:][:TAIL_LENGTH]))
        # A box ends in a bracket, so that the A of "\boxed{A} fits" is not read as an article.
        return _options_at(re.sub(r"[ ).]?\}", ")", unboxed), 0)[0]

    # The box holds a value, so the letter must be stated elsewhere.
    text = _plain(text[-TAIL_LENGTH:])
    if (position := _after_last_marker(text)) is not None:
        return _options_at(text, position)[0]
    named = _NAMED_OPTION.search(after_box)
    return _options_at(after_box, named.start())[0] if named else frozenset()


def _after_last_marker(text: str, only_final: bool = False) -> int | None:
    """Where the letters start that follow the last "answer is" to have any."""
    for marker in reversed(list(_MARKER.finditer(text))):
        has_letters = _FIRST_OPTION.match(text, marker.end()) or _JOINED_LETTERS.match(text, marker.end())
        if has_letters and (marker["final"] or not only_final):
            return marker.end()
    return None


def _last_options(text: str) -> Letters:
    """The last list of letters that stand alone, passing over those after a "not"."""
    chosen: Letters = frozenset()
    end = 0
    for capital in _LONE_CAPITAL.finditer(text):
        start = capital.start()
        if start < end:
            continue
        letters, end = _options_at(text, start)
        if not _REJECTED_BEFORE.search(text[max(start - 20, 0) : start]):
            chosen = letters
    return chosen


def _options_at(text: str, start: int) -> tuple[Letters, int]:
    """The list of letters that starts here, such as "B" or "A, C and D", and its end. "A or B" chooses nothing."""
    if joined := _JOINED_LETTERS.match(text, start):
        return frozenset(joined[0]), joined.end()
    first = _FIRST_OPTION.match(text, start)
    if not first:
        return frozenset(), start
    letters = {first["letter"].upper()}
    is_hedged = False
    end = first.end()
    while option := _NEXT_OPTION.match(text, end):
        letters.add(option["letter"].upper())
        is_hedged |= bool(option["hedge"] or option["hedge_after_text"])
        end = option.end()
    # In "B, and A is too small", the later letter starts another statement.
    if _REJECTED_AFTER.match(text, end) or (_SINGULAR_VERB.match(text, end) and not is_hedged):
        return frozenset(first["letter"].upper()), end
    if is_hedged and len(letters) > 1:
        return frozenset(), end
    return frozenset(letters), end


def _plain(text: str) -> str:
    text = latex.without_text_commands(latex.with_plain_spaces(latex.without_emphasis(text)))
    text = re.sub(r"\\[{}]", "", latex.without_delimiters(text))
    text = re.sub(r"""[\["“]([A-J])[\]"”]""", r"(\1)", text)
    return re.sub("  +", " ", text)
