"""How a server must have been started, and the commands that start one so."""

import json
import logging
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qarl.errors import QarlError
from qarl.integrations.vllm.server import VERSION, Server, ServerError
from qarl.model.config import ModelConfig
from qarl.model.families import read_config
from qarl.model.files import local_path
from qarl.model.folder import ModelFolder
from qarl.model.specs import AttentionSpec
from qarl.quant.settings import QuantSettings
from qarl.settings import flag

logger = logging.getLogger(__name__)

SERVE_FLAGS = ("--enable-scale-out", "--logprobs-mode", "processed_logprobs")
_OTHER_SCHEME = "its model is quantized in another way than this run's"


@dataclass(frozen=True)
class Served:
    positions: int
    transfer: str | None
    """The backend of its `--weight-transfer-config`."""


def how_to_start(folder: ModelFolder, settings: QuantSettings, server: Server) -> str:
    """The two commands that start a server for this run, to end an error with."""
    return f"Start vLLM {VERSION} with:\n    {_export_command(folder, settings)}\n    {_serve_command(server, folder)}"


def _export_command(folder: ModelFolder, settings: QuantSettings) -> str:
    # A run folder would bring its own settings of quantization, and the model inside it does not.
    model = folder.path if local_path(folder.name) else folder.name
    words = ["qarl", "export", model, "--out", "served", "--format", "compressed-tensors"]
    for name, field in QuantSettings.model_fields.items():
        value = getattr(settings, name)
        is_default = value == field.get_default(call_default_factory=True)
        if name == "scheme" or not is_default:
            words.append(flag(name))
            words += value if isinstance(value, list) else [value]
    if folder.config.has_experts:
        words.append("--plain-experts")
    return shlex.join(map(str, words))


def _serve_command(server: Server, folder: ModelFolder) -> str:
    flags = list(SERVE_FLAGS)
    if _has_longrope(folder.config):
        flags += ["--max-model-len", str(folder.config.max_positions)]
    host, port = server.address.hostname, server.address.port
    if host and port is not None:
        flags = ["--host", host, "--port", str(port), *flags]
    return f'VLLM_SERVER_DEV_MODE=1 vllm serve "$PWD/served" {shlex.join(flags)}'


def check(server: Server, folder: ModelFolder, changes: dict[str, Any]) -> Served:
    """Refuse a server that does not fit the run. `changes` is what our export adds to the model's config.

    Weights are not compared: all will be replaced.
    """
    try:
        version = server.get("/version")["version"]
        if version.partition("+")[0] != VERSION:
            logger.warning("the server runs vLLM %.40s, and qarl is tested with %s alone.", version, VERSION)
        config = server.get("/server_info?config_format=json")["vllm_config"]
        _check_model(server, config["model_config"], folder, changes)
        transfer_config = config["weight_transfer_config"] or {}
        return Served(config["model_config"]["max_model_len"], transfer_config.get("backend"))
    except QarlError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ServerError(f"it does not describe itself as vLLM {VERSION} does") from None


def _check_model(server: Server, model_config: dict[str, Any], folder: ModelFolder, changes: dict[str, Any]) -> None:
    theirs_is_quantized = model_config["quantization"] == "compressed-tensors"
    ours_is_quantized = "quantization_config" in changes
    if theirs_is_quantized != ours_is_quantized:
        raise ServerError(_OTHER_SCHEME)
    # An fp8 layer would take int8 codes and round them, which the updater's probe is too coarse to see.
    layers = server.post("/collective_rpc", method="get_model_inspection")["results"]
    if "Fp8" in str(layers) and "float-quantized" not in str(changes):
        raise ServerError(_OTHER_SCHEME)
    # vLLM tells only where its model lies. If we cannot read it there, the probe must do.
    config_path = Path(model_config["model"], "config.json")
    if config_path.is_absolute() and os.access(config_path, os.R_OK):
        _check_config(json.loads(config_path.read_bytes()), folder, changes)
    if model_config["dtype"] != "torch.bfloat16":
        raise ServerError(f"it computes in {model_config['dtype']}, and not in bfloat16")
    if model_config["logprobs_mode"] != "processed_logprobs":
        raise ServerError("it does not give log-probs after temperature")
    if _has_longrope(folder.config) and model_config["max_model_len"] > folder.config.max_positions:
        raise ServerError("with so large a --max-model-len, it takes LongRoPE's long factors and not the short ones")


def _has_longrope(config: ModelConfig) -> bool:
    attentions = [layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionSpec)]
    return any(attention.rope.rope_type == "longrope" for attention in attentions)


def _check_config(served: dict[str, Any], folder: ModelFolder, changes: dict[str, Any]) -> None:
    if _quantization(served) != _quantization(changes):
        raise ServerError(_OTHER_SCHEME)
    try:
        theirs = read_config({key: value for key, value in served.items() if key != "quantization_config"})
    except QarlError:
        raise ServerError(f"it serves another model, of type {served.get('model_type')!s:.40}") from None
    tied = changes.get("tie_word_embeddings", folder.config.tie_word_embeddings)
    ours = replace(folder.config, tie_word_embeddings=tied)
    if difference := theirs.difference_from(ours):
        raise ServerError(f"it serves another model, with {difference}")


def _quantization(config: dict[str, Any]) -> object:
    """What decides the names, shapes and meaning of the tensors. Other keys vary with the library's version."""
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    groups = []
    for group in quantization.get("config_groups", {}).values():
        weights = _number_format(group["weights"])
        activations = _number_format(group.get("input_activations"))
        groups.append((group["targets"], group.get("format"), weights, activations))
    return groups, set(quantization.get("ignore") or ())


def _number_format(arguments: dict[str, Any] | None) -> list[Any] | None:
    if not arguments:
        return None
    return [arguments.get(key) for key in ("num_bits", "type", "symmetric", "strategy", "group_size")]
