"""Whether two answers state different units. Nothing is converted: pint only says that `hrs` and `hours` are one."""

import functools
import re
from collections import Counter
from typing import Any

FUNCTION_WORDS = (
    "a|about|after|again|ago|all|also|although|altogether|an|and|are|as|at|away|be|because|before|but|by|can|could|did|"
    "do|does|each|either|for|from|had|has|have|hence|here|i|if|in|indeed|into|is|it|its|left|maybe|must|no|not|now|of|"
    "on|or|overall|perhaps|remain|remains|should|since|so|than|that|the|then|there|therefore|these|this|though|thus|to|"
    "too|total|was|we|were|when|where|which|while|who|will|with|would|you|works|holds|gives|means"
)
"""The words after a number are its unit up to the first of these."""

# Spellings that pint lacks, or reads as something else: to it, `pm` is a picometre.
_RESPELLINGS = {
    r"in the morning": "a.m.",
    r"in the (?:afternoon|evening)": "p.m.",
    r"\b([ap])\.? ?m\b\.?": r"\1.m",
    r"\\circ|°|\bdeg(?:rees?)?\b": " degree ",
    r"degree\W*(?:c|celsius|centigrade)\b|℃": " celsius ",
    r"degree\W*(?:f|fahrenheit)\b|℉": " fahrenheit ",
    r"\$|\b(?:us )?dollars?\b|\busd\b|\bbucks\b": " dollar ",
    r"€|\beur(?:os?)?\b": " euro ",
    r"£|\bgbp\b": " pound ",
    r"¥|\byuan\b": " yen ",
    r"₹|\brupees?\b|\binr\b": " rupee ",
    r"¢|\bcents?\b": " cent ",
    r"%|\bper cent\b": " percent ",
    r"/|\b(?:an?|each|every)(?= \w)": " per ",
    r"\bamps?\b": "ampere",
    r"\bpersons?\b": "people",
    r"\bkmph\b": "kph",
    r"\bsq\b": "square",
    r"\bcu\b": "cubic",
    r"²| squared": "^2",
    r"³| cubed": "^3",
    r"\\[a-z]+|[{}]|o'clock|\bunits?\b": "",
}
_CURRENCIES = {"dollar", "euro", "yen", "rupee", "cent"}
_TEMPERATURES = {"celsius", "fahrenheit", "kelvin"}
_OWN_MEASURES = _CURRENCIES | _TEMPERATURES | {"a.m", "p.m", "ad", "bc"}
_POWERS = {"square": 2, "cubic": 3}
_PER_PERIOD = re.compile(r"\b(?:per|an?|each|every) (?:day|week|month|year)\b")
_TOKEN = re.compile(r"([ap]\.m|[^\W\d_]+) ?(?:\^\{?(-?\d))?", re.IGNORECASE)


def differ(first: str, second: str) -> bool:
    """Whether both texts state a unit, and not the same one."""
    if not (_PER_PERIOD.search(first) and _PER_PERIOD.search(second)) and "/" not in first + second:
        # "3 hours a day" answers "3 hours".
        first, second = _PER_PERIOD.sub("", first), _PER_PERIOD.sub("", second)
    if not first.strip() or not second.strip() or first == second:
        return False
    first_measures, first_nouns = _read(first)
    second_measures, second_nouns = _read(second)
    if not (first_measures or first_nouns) or not (second_measures or second_nouns):
        return False
    if first_measures and second_measures:
        # The nouns are what is measured, or a direction: "km north" is not "km south".
        nouns_differ = bool(first_nouns and second_nouns) and not first_nouns & second_nouns
        return nouns_differ or not _same_measures(first_measures, second_measures)
    if first_measures or second_measures:
        # Against a unit of measure, only a plural such as "apples" counts as a unit. Other words are just prose.
        counted = second if first_measures else first
        return bool(re.search(r"s\b", counted)) and not first_nouns & second_nouns
    return not first_nouns & second_nouns


def _same_measures(first: dict[str, int], second: dict[str, int]) -> bool:
    if "dollar" in first and "dollar" in second:
        return True
    first, second = _without_stray_dollar(first), _without_stray_dollar(second)
    names = first.keys() | second.keys()
    if names & _CURRENCIES:
        return first.keys() & _CURRENCIES == second.keys() & _CURRENCIES  # $5 answers "5 dollars an hour".
    if {"degree": 1} in (first, second) and len(names - _TEMPERATURES) == 1:
        return True  # 30° answers "30 °C".
    return first == second


def _without_stray_dollar(measures: dict[str, int]) -> dict[str, int]:
    """Before another unit, as in "$5 cm$", the sign only opens mathematics."""
    others = {name: power for name, power in measures.items() if name != "dollar"}
    return others if any(power > 0 for power in others.values()) else measures


def _read(text: str) -> tuple[dict[str, int], set[str]]:
    """The units of measure with their powers, and the other words in the singular."""
    for pattern, spelling in _RESPELLINGS.items():
        text = re.sub(pattern, spelling, text, flags=re.IGNORECASE)
    measures: Counter[str] = Counter()
    nouns = set()
    sign = power = 1
    for word, exponent in _TOKEN.findall(text):
        name = _measure_name(word)
        # pint names a compound unit in words, as in mile_per_hour.
        for part in (name or word.lower()).split("_"):
            if part == "per":
                sign = -1
            elif part in _POWERS:
                power = _POWERS[part]
            elif name:
                measures[part] += sign * power * int(exponent or 1)
                power = 1
            else:
                nouns.add(re.sub(r"(?:ies|ie|y|es|e|s)$", "", part))
    return dict(measures), nouns


def _measure_name(word: str) -> str | None:
    if word.lower() in _OWN_MEASURES:
        return word.lower()
    # Case tells symbols apart, as in mW and MW. A word may be capitalized for any reason.
    spellings = (word, word.lower()) if len(word) <= 3 else (word.lower(), word)
    for spelling in spellings:
        if candidates := _registry().parse_unit_name(spelling):
            prefix, name, _ = candidates[0]
            return f"{prefix}{name}"
    return None


@functools.cache
def _registry() -> Any:
    import pint  # Loading takes most of a second, and few references state a unit.

    return pint.UnitRegistry()
