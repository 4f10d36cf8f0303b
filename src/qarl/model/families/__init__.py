"""Reading a config.json. Each module here is one model family, and is named for its `model_type`.

A family's module has `read(hf)`, which maps transformers' config to a `ModelConfig`, and `KEYS`, the keys of
config.json that it understands besides the shared ones. An option that it does not understand is refused by name.
"""

import importlib
import json
import pkgutil
from typing import Any

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.model.config_keys import check_remaining_keys, refuse_huge_sizes, refuse_unimplemented
from qarl.model.hf_config import SHARED_KEYS
from qarl.model.multimodal import TEXT_MODELS
from qarl.model.overridden_keys import warn_of_overridden_keys


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_config(raw: dict[str, Any]) -> ModelConfig:
    model_type = raw.get("model_type")
    if model_type not in model_types():
        cause = "config.json has no model_type"
        if model_type:
            cause = f"models of type {model_type!s:.80} are not supported"
        raise QarlError(f"{cause}. Choose one of type {', '.join(sorted([*model_types(), *TEXT_MODELS]))}.")
    import transformers

    family = importlib.import_module(f"{__name__}.{model_type}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    other_keys = {key: value for key, value in raw.items() if key not in SHARED_KEYS and key not in family.KEYS}
    try:
        refuse_huge_sizes(raw)
        refuse_unimplemented(other_keys)
        # Copy first: transformers fills in the RoPE parameters in place, and `raw` is saved again with the model.
        values = json.loads(json.dumps(raw), object_hook=_decode_infinity)
        hf = config_class(**values)
        # Its models do this again as they are built, and only then see a top-level original_max_position_embeddings.
        hf.standardize_rope_params()
        config = family.read(hf)
    except QarlError:
        raise
    except Exception as error:  # transformers' checks raise many types.
        raise QarlError(f"config.json is not valid: {' '.join(str(error).split()):.300}") from None
    check_remaining_keys(other_keys, config_class)
    warn_of_overridden_keys(raw, other_keys, hf)
    return config


def _decode_infinity(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value
