"""The text model within a multimodal checkpoint: its config, and which tensors are its own."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from qarl.errors import QarlError
from qarl.model.config_keys import refuse_unimplemented, unimplemented

logger = logging.getLogger(__name__)

T = TypeVar("T")


class TextModel(NamedTuple):
    model_type: str
    architecture: str


TEXT_MODELS = {
    "gemma3": TextModel("gemma3_text", "Gemma3ForCausalLM"),
    "mistral3": TextModel("mistral", "MistralForCausalLM"),
    "qwen3_5": TextModel("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": TextModel("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}
"""By the `model_type` of the whole."""

OTHER_PARTS = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector|mtp)\..*")
"""The names of what sees images, and of the layers that draft further tokens."""

# What a name begins with in the whole model, and in the text model alone. transformers 4.51 and older had the last two.
_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
# Keys of the whole that hold for its text model, whatever `text_config` says.
_INHERITED = {"dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "transformers_version"}
_TOKEN_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}


def is_multimodal(config_json: dict[str, Any]) -> bool:
    return str(config_json.get("model_type")) in TEXT_MODELS


def may_be_within(model_type: str) -> bool:
    """Whether a multimodal checkpoint can hold a text model of this type."""
    return any(text.model_type == model_type for text in TEXT_MODELS.values())


def text_config(whole: dict[str, Any]) -> dict[str, Any]:
    """The config.json that the text model would have alone."""
    text = whole.get("text_config")
    if not isinstance(text, dict):
        raise QarlError(f"config.json is of type {whole['model_type']}, but has no text_config. Check the config.")
    _check_outer_keys(whole, text)

    model_type, architecture = TEXT_MODELS[whole["model_type"]]
    config = {"model_type": model_type} | text | {"architectures": [architecture]}
    for key in sorted(_INHERITED | _TOKEN_KEYS):
        if whole.get(key) is not None:
            config[key] = whole[key]
    if text.get("eos_token_id") not in (None, config.get("eos_token_id")):
        outer_ends = _as_list(whole["eos_token_id"])
        config["eos_token_id"] = outer_ends + [id for id in _as_list(text["eos_token_id"]) if id not in outer_ends]
    return config


def of_text_model(by_name: Mapping[str, T]) -> dict[str, T]:
    """The entries of the text model's tensors, under the names that they have when it is alone."""
    entries = {}
    for name, value in by_name.items():
        if OTHER_PARTS.fullmatch(name):
            continue
        own_name = _name_in_text_model(name)
        # A tensor that is there under two names keeps the longer, and so is refused as unused.
        entries[name if own_name in by_name or own_name in entries else own_name] = value
    return entries


def name_in_whole(name: str) -> str:
    """What transformers' multimodal model calls a module of its text model's layers."""
    return "model.language_model." + name.removeprefix("model.")


def _name_in_text_model(name: str) -> str:
    for prefix, own_prefix in _PREFIXES.items():
        if name.startswith(prefix):
            return own_prefix + name.removeprefix(prefix)
    return name


def _check_outer_keys(whole: dict[str, Any], text: dict[str, Any]) -> None:
    """An option of the text model has no effect outside `text_config`, here or in transformers."""
    import transformers

    architectures = whole.get("architectures") or []
    if not all(str(name).endswith(("ForConditionalGeneration", "ForCausalLM")) for name in _as_list(architectures)):
        raise unimplemented("architectures", architectures)
    config_class = transformers.CONFIG_MAPPING[whole["model_type"]]
    known = {*config_class().to_dict(), *config_class.attribute_map, *_INHERITED, *_TOKEN_KEYS}
    misplaced = {key: value for key, value in whole.items() if key not in known and value != text.get(key)}
    refuse_unimplemented(misplaced)
    if switched_on := [key for key, value in misplaced.items() if value]:
        logger.warning("config.json has keys outside text_config that have no effect: %.300s", ", ".join(switched_on))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
