"""Loading a model's tokenizer, and keeping its files to save them again."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qarl.errors import QarlError

logger = logging.getLogger(__name__)

_VOCABULARY_FILES = ["tokenizer.json", "vocab.json", "tokenizer.model"]
_OTHER_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
]
_PROBE = "so the sum of 2 and 3 is 5"


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: Any
    files: dict[str, bytes]
    """By their paths within the model's folder, which may be gone by the time a long run saves."""

    def save(self, out: Path) -> None:
        """Write the files as they were. What `save_pretrained` writes cannot be read by transformers 4."""
        for name, content in self.files.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(content)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def load_tokenizer(folder: Path, model_name: str) -> LoadedTokenizer:
    if not has_tokenizer(folder):
        raise QarlError(f"{model_name} has no tokenizer. Save one beside the model with `save_pretrained`.")
    try:
        return LoadedTokenizer(_faithful_tokenizer(folder, model_name), _read_files(folder))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise QarlError(f"the tokenizer of {model_name} cannot be loaded: {error!s:.300}") from None


def _faithful_tokenizer(folder: Path, model_name: str) -> Any:
    """transformers goes by the class that the model names, and some models name the wrong one.

    DeepSeek-R1-Distill-Llama's byte-level tokenizer is labelled as Llama 2's, which then drops every space.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    as_labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _round_trip(as_labelled) == _PROBE:
        return as_labelled
    if (folder / "tokenizer.json").exists():
        as_stored = PreTrainedTokenizerFast.from_pretrained(folder)
        if _round_trip(as_stored) == _PROBE:
            return as_stored
    logger.warning(
        "the tokenizer of %s turns %r into %.80r, so prompts and responses may lose text. Check its files.",
        model_name,
        _PROBE,
        _round_trip(as_labelled),
    )
    return as_labelled


def _round_trip(tokenizer: Any) -> str:
    try:
        ids = tokenizer.encode(_PROBE, add_special_tokens=False)
    except Exception:  # A small vocabulary with no token for the unknown.
        return ""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def _read_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for pattern in _VOCABULARY_FILES + _OTHER_FILES:
        for path in folder.glob(pattern):
            files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return files
