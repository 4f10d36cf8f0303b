"""A model folder, found by hub name or path: its config, tokenizer and weights.

Only JSON, safetensors and tokenizer files are read, so nothing in a model runs as code.
"""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from qarl.errors import QarlError
from qarl.model import hub, multimodal
from qarl.model.adapter_config import ADAPTER_CONFIG, AdapterConfig
from qarl.model.config import ModelConfig
from qarl.model.families import read_config
from qarl.model.files import local_path, read_json
from qarl.model.stored_adapter import StoredAdapter
from qarl.model.stored_scheme import read_scheme
from qarl.model.stored_weights import StoredWeights
from qarl.model.tokenizer import LoadedTokenizer, has_tokenizer, load_tokenizer
from qarl.records import OUTDATED

logger = logging.getLogger(__name__)

_NOT_SAFETENSORS = "Save it as safetensors: pickled weights are never loaded."


class ModelFolder:
    """Opening one reads only the config. A hub model's weights are fetched when first asked for."""

    def __init__(self, model: str | Path, is_base: bool = False) -> None:
        """`model` is a model folder, a run folder, or a hub name with an optional `@REVISION`.

        It may hold floats, compressed-tensors codes, or a PEFT adapter, unless it `is_base` of another adapter.
        """
        self.name = str(model)
        local = local_path(model)
        self.path = _model_in(local.absolute()) if local else hub.download(self.name)
        self.commit = None if local else self.path.name
        """The hub's commit that all files come from. None for a local folder."""
        self.adapter = AdapterConfig.read(self.path) if (self.path / ADAPTER_CONFIG).exists() else None
        """Set if the folder holds a PEFT adapter. All that it lacks then comes from its base model."""
        if self.adapter and is_base:
            raise QarlError(f"{self.name} is an adapter too. Merge it first: qarl export ADAPTER --out FOLDER")
        self._base = _open_base(self.name, self.adapter) if self.adapter else self
        self.generation_config = self._base.path / "generation_config.json"

        config_json = _read_config_json(self._base.path, self._base.name)
        self.is_multimodal = multimodal.is_multimodal(config_json)
        """If so, all else here is of its text model."""
        self.raw_config = multimodal.text_config(config_json) if self.is_multimodal else config_json
        """Without any `quantization_config`, since `value` gives floats."""
        quantization_config = self.raw_config.pop("quantization_config", None)
        self._stored_scheme = read_scheme(quantization_config) if quantization_config else None
        self.config: ModelConfig = self._base.config if self.adapter else read_config(self.raw_config)
        if self.adapter or quantization_config:
            self.config = replace(self.config, stored_bytes=4)

    @cached_property
    def tokenizer(self) -> Any:
        return self._loaded_tokenizer.tokenizer

    def save_tokenizer(self, out: Path) -> None:
        self._loaded_tokenizer.save(out)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The ids of the tokens that a response's text leaves out, by their names."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return {token.content: id for id, token in added_tokens.items() if token.special}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every id that any of the model's files calls an end. Nothing else in generation_config.json is used."""
        values = [self.tokenizer.eos_token_id, self.raw_config.get("eos_token_id")]
        if self.generation_config.exists():
            values.append(read_json(self.generation_config).get("eos_token_id"))
        ids: list[Any] = []
        for value in values:
            ids += value if isinstance(value, list) else [value]
        return frozenset(id for id in ids if isinstance(id, int))

    def value(self, name: str) -> Tensor:
        """One weight, in the type that it is stored in. Codes, and weights with an adapter, are given in fp32."""
        weight = self._base._weights.read(name)
        return self._adapter_weights.merge(name, weight) if self.adapter else weight

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The settings with which a quantized checkpoint keeps its codes. Empty for an unquantized one."""
        stored = self._stored_scheme
        if stored is None:
            return {}
        quantized = self._base._weights.quantized
        unquantized = [name for name in self.config.projections if name not in quantized]
        return {
            "scheme": stored.scheme,
            "group_size": stored.group_size,
            "unquantized": [] if stored.scheme == "bf16" else unquantized,
            "head_scheme": stored.head_scheme if self.config.head in quantized else "bf16",
        }

    def scales(self, name: str) -> Tensor:
        """The scales of a weight that a quantized checkpoint holds as codes."""
        return self._base._weights.scales(name)

    @cached_property
    def _loaded_tokenizer(self) -> LoadedTokenizer:
        owner = self if has_tokenizer(self.path) else self._base
        return load_tokenizer(owner.path, owner.name, self.is_multimodal)

    @cached_property
    def _adapter_weights(self) -> StoredAdapter:
        assert self.adapter is not None
        [file] = self._fetch(["adapter_model.safetensors"], _NOT_SAFETENSORS)
        return StoredAdapter(file, self.adapter, self.config)

    @cached_property
    def _weights(self) -> StoredWeights:
        if self.is_multimodal:
            logger.info("%s is multimodal. Only its text model is loaded, trained and saved.", self.name)
        index = self.path / "model.safetensors.index.json"
        if index.exists() and not (self.path / "model.safetensors").exists():
            files = self._fetch(_shard_names(index), "Download or copy it again.")
        else:
            files = self._fetch(["model.safetensors"], _NOT_SAFETENSORS)
        return StoredWeights(files, self.config, self.name, self._stored_scheme)

    def _fetch(self, names: list[str], remedy: str) -> list[Path]:
        files = [self.path / name for name in names]
        if self.commit and not all(file.exists() for file in files):
            hub_name, _ = hub.split_revision(self.name)
            hub.download(f"{hub_name}@{self.commit}", names)
        for file in files:
            if not file.exists():
                raise QarlError(f"{self.name} has no {file.name}. {remedy}")
        return files


def _open_base(name: str, adapter: AdapterConfig) -> ModelFolder:
    try:
        return ModelFolder(adapter.base_model, is_base=True)
    except QarlError as error:
        raise QarlError(f"the adapter {name} needs its base_model_name_or_path: {error}") from None


def _read_config_json(folder: Path, name: str) -> dict[str, Any]:
    path = folder / "config.json"
    # A hub model's GGUF files are not fetched, but its name tells of them.
    if not path.exists() and (name.lower().endswith("gguf") or any(folder.glob("*.gguf"))):
        raise _gguf(name)
    return read_json(path)


def _gguf(name: str) -> QarlError:
    return QarlError(f"{name} is in the GGUF format, which qarl does not read. Use the model's safetensors.")


def _model_in(path: Path) -> Path:
    """A model folder itself, or a run folder's model/."""
    if not path.is_dir():
        if path.suffix.lower() == ".gguf":
            raise _gguf(str(path))
        raise QarlError(f"{path} is a file. Name the model's folder.")
    is_run = (path / "config.toml").exists() and not (path / "config.json").exists()
    if not is_run:
        return path
    if not (path / "model").is_dir():
        raise QarlError(
            f"the run in {path} has no model yet. Run its command again to finish it, "
            "or make a model of a checkpoint: qarl export RUN --checkpoint last --out FOLDER"
        )
    if (path / OUTDATED).exists():
        logger.warning(
            "%s was extended and then stopped, so its model/ is older than its last checkpoint. For that one, use "
            "qarl export RUN --checkpoint last --out FOLDER",
            path,
        )
    return path / "model"


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise QarlError(f"{index} has no weight_map. Download or copy it again.")
    paths = multimodal.of_text_model(weight_map).values()
    # Only the last part of each path counts, so an index cannot point outside its folder.
    return sorted({Path(str(path)).name for path in paths})
