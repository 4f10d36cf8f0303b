"""The scheme of a compressed-tensors checkpoint, from the `quantization_config` in its config.json."""

from dataclasses import dataclass
from typing import Any

from qarl.errors import QarlError
from qarl.model.config import LM_HEAD
from qarl.quant.settings import SchemeName

# The type of the weights, and that of the activations.
_SCHEMES: dict[tuple[str, str | None], SchemeName] = {
    ("int8", "int8"): "w8a8",
    ("int4", "int8"): "w4a8",
    ("int4", None): "w4a16",
    ("float8", "float8"): "fp8",
}
_FORMATS = (None, "int-quantized", "float-quantized", "pack-quantized", "naive-quantized", "mixed-precision")
_OFF: tuple[Any, ...] = (None, {})
_REMEDY = "Use the unquantized model, or compressed-tensors in w8a8, w4a8, w4a16 or fp8."


@dataclass(frozen=True)
class StoredScheme:
    """Which layers have codes is told by the tensors, so `targets` and `ignore` need not be matched."""

    scheme: SchemeName
    head_scheme: SchemeName
    """It applies only if the head has codes."""
    group_size: int | None


def read_scheme(config: Any) -> StoredScheme:
    """Refuses what is not one of our schemes, by the key that says so."""
    try:
        return _read_scheme(config)
    except (AttributeError, KeyError, TypeError) as error:
        raise QarlError(f"quantization_config in config.json is not valid ({error!r:.100}). {_REMEDY}") from None


def _read_scheme(config: dict[str, Any]) -> StoredScheme:
    if config.get("quant_method") is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        raise _unsupported("quant_method", "bitsandbytes")
    _require(config, "quant_method", ["compressed-tensors"])
    _require(config, "format", _FORMATS)
    _require(config, "quantization_status", [None, "compressed", "frozen"])
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        _require(config, key, _OFF)

    layers: set[SchemeName] = set()
    head: set[SchemeName] = set()
    group_sizes = set()
    for group in config["config_groups"].values():
        is_for_head = all(LM_HEAD in target for target in group["targets"])
        (head if is_for_head else layers).add(_read_group(group))
        if group["weights"]["strategy"] == "group":
            group_sizes.add(group["weights"]["group_size"])
    if len(layers) > 1 or len(head) > 1:
        raise _unsupported("config_groups", " and ".join(sorted(layers | head)))
    if len(group_sizes) > 1 or not all(isinstance(size, int) and size in range(8, 1025, 8) for size in group_sizes):
        raise _unsupported("group_size", " and ".join(map(str, group_sizes)))
    scheme: SchemeName = min(layers, default="bf16")
    return StoredScheme(scheme, min(head, default=scheme), min(group_sizes, default=None))


def _read_group(group: dict[str, Any]) -> SchemeName:
    """One entry of `config_groups`."""
    weights, activations = group["weights"], group.get("input_activations")
    _require(group, "format", _FORMATS)
    _require(group, "output_activations", _OFF)
    weight_type = _number_type(weights)
    if all(weight_type != known for known, _ in _SCHEMES):
        raise _unsupported("weights.type and num_bits", weight_type)
    _require(weights, "strategy", ["group" if weight_type == "int4" else "channel"], "weights.")
    _require(weights, "symmetric", [True], "weights.")
    # Ordering by "weight" leaves the columns in place. Ordering by "group" does not.
    _require(weights, "actorder", [None, False, "weight", "static"], "weights.")

    activation_type = None
    if activations:
        activation_type = _number_type(activations)
        _require(activations, "dynamic", [True], "input_activations.")
        _require(activations, "strategy", ["token"], "input_activations.")
        _require(activations, "symmetric", [True], "input_activations.")
    if (weight_type, activation_type) not in _SCHEMES:
        raise _unsupported(f"input_activations, for {weight_type} weights,", activation_type)
    return _SCHEMES[weight_type, activation_type]


def _number_type(arguments: dict[str, Any]) -> str:
    return f"{arguments['type']}{arguments['num_bits']}"


def _require(section: dict[str, Any], key: str, allowed: Any, prefix: str = "") -> None:
    if section.get(key) not in allowed:
        raise _unsupported(prefix + key, section.get(key))


def _unsupported(key: str, value: Any) -> QarlError:
    return QarlError(f"quantization_config sets {key} to {value!r:.80}, which qarl does not read. {_REMEDY}")
