"""Which of llama.cpp's built-in ways of splitting text is a tokenizer's. A GGUF file holds only its name."""

from typing import Any

Step = dict[str, Any]
"""A normalizer or a pre-tokenizer, as tokenizer.json describes it."""

SPACE = "▁"
"""How SentencePiece writes a space."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = "the pattern that ByteLevel has built in"


def _pattern(words: list[str], digits: str, symbols: str) -> str:
    return "|".join([*words, digits, symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_WORDS = [_CONTRACTION, _LEAD + r"\p{L}+"]
_MARKED_WORDS = [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+"]
_NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_pattern(_WORDS, _DIGIT, _SYMBOLS + r"[\r\n]*"),): "qwen2",
    (_pattern(_WORDS, _THREE_DIGITS, _SYMBOLS + r"[\r\n]*"),): "dbrx",
    (_pattern(_MARKED_WORDS, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),): "qwen35",
    (_pattern(_CASED_WORDS, _DIGIT, _SYMBOLS + r"[\r\n/]*"),): "tekken",
    (_pattern([f"{word}{_CONTRACTION}?" for word in _CASED_WORDS], _THREE_DIGITS, _SYMBOLS + r"[\r\n/]*"),): "gpt-4o",
}
"""By the patterns that split a text, one after the other."""


def byte_level_name(description: dict[str, Any]) -> str | None:
    """The name of a byte-level BPE's pre-tokenizer, or None if llama.cpp would tokenize in another way."""
    if any(step["type"] != "NFC" for step in _steps(description["normalizer"])):
        return None
    steps = _steps(description["pre_tokenizer"])
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return None
    *splits, byte_level = steps
    patterns = [_pattern_of(step) for step in splits]
    if byte_level["use_regex"]:
        patterns.append(_GPT2)
    name = _NAMES.get(tuple(patterns))
    # Llama 3 has the same pattern, and takes a word that is in its vocabulary without merging.
    return "llama-bpe" if name == "dbrx" and description["model"]["ignore_merges"] else name


def is_sentencepiece(description: dict[str, Any]) -> bool:
    """Whether a BPE does nothing to a text but mark its spaces, and spells unknown characters in bytes."""
    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    marks_spaces = any(step["type"] in ("Replace", "Metaspace") for step in steps)
    return description["model"]["byte_fallback"] and marks_spaces and all(map(_only_marks_spaces, steps))


def _steps(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    steps = []
    for inner in step.get("normalizers", []) + step.get("pretokenizers", []):
        steps += _steps(inner)
    return steps


def _pattern_of(step: Step) -> str:
    """The pattern whose matches become pieces of their own. Empty for a step that does something else."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    # The patterns above match every character, so removing what they do not match removes nothing.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "")
    return ""


def _only_marks_spaces(step: Step) -> bool:
    match step:
        case {"type": "Replace", "pattern": {"String": " "}, "content": mark} | {"type": "Prepend", "prepend": mark}:
            return mark == SPACE
        case {"type": "Metaspace", "split": False, "replacement": mark}:
            return mark == SPACE
        case {"type": "Split", "pattern": {"String": " "}}:
            return True  # Gemma splits at spaces once none is left.
    return False
