"""Loading a model's tokenizer, and keeping its files to save them again."""

import json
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


def load_tokenizer(folder: Path, model_name: str, is_multimodal: bool = False) -> LoadedTokenizer:
    if not has_tokenizer(folder):
        raise QarlError(f"{model_name} has no tokenizer. Save one beside the model with `save_pretrained`.")
    try:
        loaded = LoadedTokenizer(_faithful_tokenizer(folder, model_name), _read_files(folder))
        if is_multimodal:
            _take_processors_template(loaded)
            _name_own_class(loaded)
        return loaded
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


def _take_processors_template(loaded: LoadedTokenizer) -> None:
    """Some multimodal models have their chat template only in the processor's file, which no tokenizer reads."""
    if not loaded.tokenizer.chat_template and "chat_template.json" in loaded.files:
        template = json.loads(loaded.files["chat_template.json"])["chat_template"]
        loaded.tokenizer.chat_template = template
        loaded.files["chat_template.jinja"] = template.encode()


def _name_own_class(loaded: LoadedTokenizer) -> None:
    """transformers knows that Qwen3.5 names Qwen2's class wrongly, but not once its text model is saved alone."""
    own_class = type(loaded.tokenizer).__name__
    settings = json.loads(loaded.files.get("tokenizer_config.json", "{}"))
    if own_class not in ("TokenizersBackend", settings.get("tokenizer_class", own_class).removesuffix("Fast")):
        loaded.files["tokenizer_config.json"] = json.dumps(settings | {"tokenizer_class": own_class}, indent=2).encode()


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
