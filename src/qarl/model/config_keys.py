"""The keys of config.json that a family does not understand: which are refused, and which only get a warning."""

import logging
from typing import Any

from qarl.errors import QarlError
from qarl.model.brought_settings import CACHE_KEY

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
    "embd_pdrop",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "resid_pdrop",
    "router_aux_loss_coef",
    "use_cache",
}
# Keys that our exports and other tools leave in configs. They are not worth a warning.
_BOOKKEEPING = {
    CACHE_KEY,
    "_name_or_path",
    "auto_map",
    "is_llama_config",
    "layer_types",
    "max_window_layers",
    "num_local_experts",
    "pretraining_tp",
    "torch_dtype",
    "transformers.js_config",
}
_LIMITS = {"num_hidden_layers": 1024, "num_experts": 4096, "num_local_experts": 4096, "num_labels": 1 << 16}


def unimplemented(key: str, value: Any) -> QarlError:
    return QarlError(f"config.json sets {key} to {value!r:.80}, which qarl does not implement. Use a model without it.")


def require_values(hf: Any, **implemented: Any) -> None:
    """Refuse any of these keys that is set to another value."""
    for key, value in implemented.items():
        if getattr(hf, key, None) not in (None, value):
            raise unimplemented(key, getattr(hf, key))


def refuse_huge_sizes(raw: dict[str, Any]) -> None:
    """transformers builds lists of these lengths as it reads a config."""
    for key, limit in _LIMITS.items():
        if isinstance(raw.get(key), int) and raw[key] > limit:
            raise QarlError(f"config.json sets {key} to {raw[key]}, and qarl takes at most {limit}. Check the config.")


def refuse_unimplemented(options: dict[str, Any]) -> None:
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


def check_remaining_keys(options: dict[str, Any], config_class: Any) -> None:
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
