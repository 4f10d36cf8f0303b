"""Reading `rope_parameters`. transformers has already moved the older `rope_theta` and `rope_scaling` into them."""

import math
from collections.abc import Callable, Collection
from typing import Any

from qarl.model.config_keys import unimplemented
from qarl.model.rope import RopeSpec
from qarl.model.specs import require_positive

MOST_POSITIONS = 1 << 20

Parameters = dict[str, Any]


def read_rope(hf: Any, layer_type: str | None = None, keys: Collection[str] = ()) -> RopeSpec:
    """`layer_type` chooses the parameters, in a family that has them for each type of layer.

    `keys` are the other parameters that the family takes: `partial_rotary_factor`, and any that text has no use for.
    """
    given = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    # Each reader removes the keys that it understands. A null stands for the default.
    parameters = {key: value for key, value in given.items() if value is not None}
    rope_type = parameters.pop("rope_type", parameters.pop("type", "default"))
    if rope_type not in _SCALING_READERS:
        raise unimplemented("the RoPE scaling (rope_scaling or rope_parameters)", rope_type)

    rotary_dim = _take_rotary_dim(hf, parameters, "partial_rotary_factor" in keys)
    values = _take_positive(parameters, "rope_theta") | _SCALING_READERS[rope_type](hf, parameters)
    for key, value in parameters.items():
        if key not in keys:
            raise unimplemented(f"RoPE's {key}", value)
    rope = RopeSpec(rotary_dim, max_positions(hf), rope_type=rope_type, **values)
    if rope_type == "longrope" and 2 * len(rope.short_factor) != rotary_dim:
        raise ValueError("short_factor must have a number for each pair of rotated channels.")
    if rope_type == "yarn" and rope.rope_theta <= 1:
        raise ValueError("YaRN needs a rope_theta above 1.")
    return rope


def no_rope(hf: Any) -> RopeSpec:
    """For a layer that rotates nothing."""
    return RopeSpec(rotary_dim=0, max_positions=max_positions(hf), rope_theta=1.0)


def max_positions(hf: Any) -> int:
    """How many tokens a prompt and its response may have together."""
    limit = hf.max_position_embeddings
    for parameters in parameter_sets(hf):
        rope_type = parameters.get("rope_type")
        if rope_type == "yarn" and parameters.get("factor"):
            # Qwen's instructions for switching YaRN on leave max_position_embeddings as it was.
            limit = max(limit, int(parameters["factor"] * parameters["original_max_position_embeddings"]))
        if rope_type == "longrope" and parameters.get("short_factor") != parameters.get("long_factor"):
            # transformers rotates all of a longer sequence with long_factor. A token's log-prob would then depend on
            # how many tokens follow it, which the sampler cannot know.
            limit = min(limit, int(parameters["original_max_position_embeddings"]))
    return min(limit, MOST_POSITIONS)


def parameter_sets(hf: Any) -> list[Parameters]:
    """One for each type of layer, or the one that all layers share."""
    by_layer_type = [each for each in hf.rope_parameters.values() if isinstance(each, dict)]
    return by_layer_type or [hf.rope_parameters]


def head_dim(hf: Any) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def _take_rotary_dim(hf: Any, parameters: Parameters, may_be_partial: bool) -> int:
    share = parameters.pop("partial_rotary_factor", 1)
    if share == 1:
        return head_dim(hf)
    if not may_be_partial:
        raise unimplemented("partial_rotary_factor", share)
    if not 0 < share < 1 or int(head_dim(hf) * share) % 2:
        raise ValueError("partial_rotary_factor must be from 0 to 1, and leave an even number of channels.")
    return int(head_dim(hf) * share)


def _take_positive(parameters: Parameters, *required: str, **defaults: float) -> Parameters:
    values = {key: parameters.pop(key, defaults.get(key)) for key in [*required, *defaults]}
    require_positive(**values)
    return {key: float(value) for key, value in values.items()}


def _take_extension(hf: Any, parameters: Parameters) -> Parameters:
    """The original context, and the factor by which it grew."""
    values = _take_positive(parameters, "original_max_position_embeddings")
    growth = hf.max_position_embeddings / values["original_max_position_embeddings"]
    return values | _take_positive(parameters, factor=growth)


def _read_llama3(hf: Any, parameters: Parameters) -> Parameters:
    keys = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
    values = _take_positive(parameters, *keys)
    if values["low_freq_factor"] > values["high_freq_factor"]:
        raise ValueError("low_freq_factor must not exceed high_freq_factor.")
    return values


def _read_yarn(hf: Any, parameters: Parameters) -> Parameters:
    values = _take_extension(hf, parameters)
    growth = 0.1 * math.log(max(values["factor"], 1))
    mscale, mscale_all_dim = parameters.pop("mscale", 0), parameters.pop("mscale_all_dim", 0)
    if not mscale or not mscale_all_dim:
        mscale, mscale_all_dim = 1, 0
    attention_factor = (1 + mscale * growth) / (1 + mscale_all_dim * growth)
    values |= _take_positive(parameters, attention_factor=attention_factor, beta_fast=32, beta_slow=1)
    return values | {"truncate": bool(parameters.pop("truncate", True))}


def _read_longrope(hf: Any, parameters: Parameters) -> Parameters:
    values = _take_extension(hf, parameters)
    growth = math.log(max(values["factor"], 1), values["original_max_position_embeddings"])
    values |= _take_positive(parameters, attention_factor=math.sqrt(1 + growth))
    parameters.pop("long_factor")  # max_positions() keeps sequences too short for it.
    short_factor = tuple(parameters.pop("short_factor"))
    for factor in short_factor:
        require_positive(short_factor=factor)
    return values | {"short_factor": short_factor}


_SCALING_READERS: dict[str, Callable[[Any, Parameters], Parameters]] = {
    "default": lambda hf, parameters: {},
    "linear": lambda hf, parameters: _take_positive(parameters, "factor"),
    "llama3": _read_llama3,
    "yarn": _read_yarn,
    "longrope": _read_longrope,
}
