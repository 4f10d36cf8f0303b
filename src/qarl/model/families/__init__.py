"""Reading a config.json. Each module here is one model family, and is named for its `model_type`.

A family's module has `read(hf)`, which maps transformers' config to a `ModelConfig`, and `KEYS`, the keys of
config.json that it understands besides the shared ones. An option that it does not understand is refused by name.
"""

import importlib
import json
import logging
import pkgutil
from typing import Any

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.model.hf_config import SHARED_KEYS, unimplemented

logger = logging.getLogger(__name__)

# Options that change what a model computes. Unless its family understands one, it must have one of these values,
_IMPLEMENTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "partial_rotary_factor": (None, 1),
    "is_causal": (None, True),
}
# or be switched off.
_MUST_BE_OFF = {
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "mlp_bias",
    "no_rope_layers",
    "output_router_logits",
    "quantization_config",
    "rope_interleaved",
    "router_jitter_noise",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "sliding_window",
    "use_mrope",
    "use_qk_norm",
    "use_sliding_window",
}
# Keys of transformers' configs that have no bearing on what the model computes here.
_IRRELEVANT = {
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "pretraining_tp",
    "router_aux_loss_coef",
    "use_cache",
}
# Keys that other tools leave in many configs. They are not worth a warning.
_BOOKKEEPING = {
    "_name_or_path",
    "is_llama_config",
    "layer_types",
    "max_window_layers",
    "num_local_experts",
    "torch_dtype",
    "transformers.js_config",
}
_LIMITS = {"num_hidden_layers": 1024, "num_experts": 4096, "num_local_experts": 4096, "num_labels": 1 << 16}


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_config(raw: dict[str, Any]) -> ModelConfig:
    model_type = raw.get("model_type")
    if model_type not in model_types():
        cause = "config.json has no model_type"
        if model_type:
            cause = f"models of type {model_type!s:.80} are not supported"
        raise QarlError(f"{cause}. Choose one of type {', '.join(model_types())}.")
    import transformers

    family = importlib.import_module(f"{__name__}.{model_type}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    other_keys = {key: value for key, value in raw.items() if key not in SHARED_KEYS and key not in family.KEYS}
    try:
        _refuse_huge_sizes(raw)
        _refuse_unimplemented(other_keys)
        # Copy first: transformers fills in the RoPE parameters in place, and `raw` is saved again with the model.
        values = json.loads(json.dumps(raw), object_hook=_decode_infinity)
        config = family.read(config_class(**values))
    except QarlError:
        raise
    except Exception as error:  # transformers' checks raise many types.
        raise QarlError(f"config.json is not valid: {' '.join(str(error).split()):.300}") from None
    _check_remaining_keys(other_keys, config_class)
    return config


def _decode_infinity(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def _refuse_huge_sizes(raw: dict[str, Any]) -> None:
    """transformers builds lists of these lengths as it reads a config."""
    for key, limit in _LIMITS.items():
        if isinstance(raw.get(key), int) and raw[key] > limit:
            raise QarlError(f"config.json sets {key} to {raw[key]}, and qarl takes at most {limit}. Check the config.")


def _refuse_unimplemented(options: dict[str, Any]) -> None:
    for key, value in options.items():
        if not _is_implemented(key, value):
            raise unimplemented(key, value)


def _is_implemented(key: str, value: Any) -> bool:
    if key in _MUST_BE_OFF:
        return not value
    if key in _IMPLEMENTED_VALUES:
        return value in _IMPLEMENTED_VALUES[key]
    if key == "layer_types":
        return all(layer_type == "full_attention" for layer_type in value or ())
    if key == "architectures":
        return all(str(name).endswith("ForCausalLM") for name in value or ())
    return True


def _check_remaining_keys(options: dict[str, Any], config_class: Any) -> None:
    """Refuse a key that transformers' model of this family would act on. Warn of one that it would ignore too."""
    from transformers import PretrainedConfig

    settled = {*_MUST_BE_OFF, *_IMPLEMENTED_VALUES, *_BOOKKEEPING, *PretrainedConfig().to_dict()}
    defaults = config_class().to_dict()
    unknown = []
    for key in sorted(options.keys() - settled):
        own_name = config_class.attribute_map.get(key, key)
        if own_name not in defaults:
            unknown.append(key)
        elif key not in _IRRELEVANT and options[key] != defaults[own_name]:
            raise unimplemented(key, options[key])
    if unknown:
        model_type = config_class.model_type
        logger.warning("config.json has keys that a %s model does not use: %.300s", model_type, ", ".join(unknown))
