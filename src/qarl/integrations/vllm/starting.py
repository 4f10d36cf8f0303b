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
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder, local_path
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
    # A run folder would bring its own settings of quantization, and the model inside it does not.
    model = folder.path if local_path(folder.name) else folder.name
    export = ["qarl", "export", model, "--out", "served", "--format", "compressed-tensors"]
    for name, field in QuantSettings.model_fields.items():
        value = getattr(settings, name)
        if name == "scheme" or value != field.get_default(call_default_factory=True):
            export += [flag(name), *(value if isinstance(value, list) else [value])]
    export += ["--plain-experts"] if folder.config.has_experts else []
    host, _, port = server.address.netloc.rpartition(":")
    place = ["--host", host.strip("[]"), "--port", port] if host and port.isdigit() else []
    serve = f'VLLM_SERVER_DEV_MODE=1 vllm serve "$PWD/served" {shlex.join([*place, *SERVE_FLAGS])}'
    return f"Start vLLM {VERSION} with:\n    {shlex.join(map(str, export))}\n    {serve}"


def check(server: Server, folder: ModelFolder, changes: dict[str, Any]) -> Served:
    """`changes` is what our export adds to the model's config. Weights are not compared: all will be replaced."""
    try:
        if (version := server.get("/version")["version"]).partition("+")[0] != VERSION:
            logger.warning("the server runs vLLM %.40s, and qarl is tested with %s alone.", version, VERSION)
        config = server.get("/server_info?config_format=json")["vllm_config"]
        model = config["model_config"]
        if (model["quantization"] == "compressed-tensors") != ("quantization_config" in changes):
            raise ServerError(_OTHER_SCHEME)
        # An fp8 layer would take int8 codes and round them, which the probe is too coarse to see.
        layers = server.post("/collective_rpc", method="get_model_inspection")["results"]
        if "Fp8" in str(layers) and "float-quantized" not in str(changes):
            raise ServerError(_OTHER_SCHEME)
        # vLLM tells only where its model lies. If that is out of sight, the updater's probe must do.
        if (path := Path(model["model"], "config.json")).is_absolute() and os.access(path, os.R_OK):
            _check_config(json.loads(path.read_bytes()), folder, changes)
        if model["dtype"] != "torch.bfloat16":
            raise ServerError(f"it computes in {model['dtype']}, and not in bfloat16")
        if model["logprobs_mode"] != "processed_logprobs":
            raise ServerError("it does not give log-probs after temperature")
        return Served(model["max_model_len"], (config["weight_transfer_config"] or {}).get("backend"))
    except QarlError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ServerError(f"it does not describe itself as vLLM {VERSION} does") from None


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
    if not (quantization := config.get("quantization_config")):
        return None

    def numbers(side: dict[str, Any] | None) -> object:
        return side and [side.get(key) for key in ("num_bits", "type", "symmetric", "strategy", "group_size")]

    groups = [
        (group["targets"], group.get("format"), numbers(group["weights"]), numbers(group.get("input_activations")))
        for group in quantization.get("config_groups", {}).values()
    ]
    return groups, set(quantization.get("ignore") or ())
