"""Values of config.json that transformers drops without a word, because another key says otherwise.

We compute what transformers does, so that exports agree with it, and say what was dropped.
"""

import logging
from collections.abc import Iterator
from typing import Any

from qarl.model.hf_rope import parameter_sets

logger = logging.getLogger(__name__)

# The top-level keys of older configs, and their names among the RoPE parameters.
_OLDER_ROPE_KEYS = {
    "partial_rotary_factor": "partial_rotary_factor",
    "rope_local_base_freq": "rope_theta",
    "rope_theta": "rope_theta",
}


def warn_of_overridden_keys(raw: dict[str, Any], other_keys: dict[str, Any], hf: Any) -> None:
    """`other_keys` are those of `raw` that the family does not read."""
    if dropped := [*_dropped_from_rope(raw, hf), *_dropped_from_window(other_keys, hf)]:
        logger.warning(
            "config.json contradicts itself, so these have no effect, here or in transformers: %.300s. "
            "Give RoPE's settings only in rope_parameters, and a window only in sliding_window.",
            ", ".join(dropped),
        )


def _dropped_from_rope(raw: dict[str, Any], hf: Any) -> Iterator[str]:
    in_use = [pair for parameters in parameter_sets(hf) for pair in parameters.items()]
    for key, name in _OLDER_ROPE_KEYS.items():
        is_neutral = key == "partial_rotary_factor" and raw.get(key) == 1 and name not in dict(in_use)
        if raw.get(key) is not None and (name, raw[key]) not in in_use and not is_neutral:
            yield f"{key} = {raw[key]}"
    for name, value in _pairs(raw.get("rope_parameters") or {}):
        if value not in (None, "default") and (name, value) not in in_use:
            yield f"rope_parameters' {name} = {value}"


def _pairs(parameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in parameters.items():
        yield from value.items() if isinstance(value, dict) else [(name, value)]


def _dropped_from_window(other_keys: dict[str, Any], hf: Any) -> Iterator[str]:
    if getattr(hf, "sliding_window", None):
        yield from (key for key in ("layer_types", "use_sliding_window") if other_keys.get(key) is not None)
