"""A model folder, found by hub name or path: its config, tokenizer and weights.

Only JSON, safetensors and tokenizer files are read, so nothing in a model runs as code.
"""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from qarl.errors import QarlError
from qarl.model import hub
from qarl.model.families import read_config
from qarl.model.files import local_path, read_json
from qarl.model.stored_weights import StoredWeights
from qarl.model.tokenizer import LoadedTokenizer, load_tokenizer
from qarl.records import OUTDATED

logger = logging.getLogger(__name__)


class ModelFolder:
    """Opening one reads only the config. A hub model's weights are fetched when first asked for."""

    def __init__(self, model: str | Path) -> None:
        """`model` is a model folder, a run folder, or a hub name with an optional `@REVISION`."""
        self.name = str(model)
        local = local_path(model)
        self.path = _model_in(local.absolute()) if local else hub.download(self.name)
        self.commit = None if local else self.path.name
        """The hub's commit that all files come from. None for a local folder."""
        if (self.path / "adapter_config.json").exists():
            raise QarlError(f"{self.name} holds a PEFT adapter. Merge it with `merge_and_unload`, and save the result.")
        self.raw_config = read_json(self.path / "config.json")
        self.config = read_config(self.raw_config)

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
        generation_config = self.path / "generation_config.json"
        if generation_config.exists():
            values.append(read_json(generation_config).get("eos_token_id"))
        ids: list[Any] = []
        for value in values:
            ids += value if isinstance(value, list) else [value]
        return frozenset(id for id in ids if isinstance(id, int))

    def value(self, name: str) -> Tensor:
        """One weight, in the type that it is stored in."""
        return self._weights.read(name)

    @cached_property
    def _loaded_tokenizer(self) -> LoadedTokenizer:
        return load_tokenizer(self.path, self.name)

    @cached_property
    def _weights(self) -> StoredWeights:
        index = self.path / "model.safetensors.index.json"
        if index.exists() and not (self.path / "model.safetensors").exists():
            names = _shard_names(index)
            remedy = "Download or copy it again."
        else:
            names = ["model.safetensors"]
            remedy = "Save it as safetensors: pickled weights are never loaded."

        files = [self.path / name for name in names]
        if self.commit and not all(file.exists() for file in files):
            hub_name, _ = hub.split_revision(self.name)
            hub.download(f"{hub_name}@{self.commit}", names)
        for file in files:
            if not file.exists():
                raise QarlError(f"{self.name} has no {file.name}. {remedy}")
        return StoredWeights(files, self.config, self.name)


def _model_in(path: Path) -> Path:
    """A model folder itself, or a run folder's model/."""
    if not path.is_dir():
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
    # Only the last part of each path counts, so an index cannot point outside its folder.
    return sorted({Path(str(path)).name for path in weight_map.values()})
