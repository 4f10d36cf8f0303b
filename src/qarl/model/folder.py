"""A model folder: finding it by hub name or path, and reading its config, tokenizer and weights.

Only JSON, safetensors and tokenizer files are read, so nothing in a model runs as code.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import EMBEDDING
from qarl.model.families import read_config
from qarl.model.layouts import Piece, pieces

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_FLOATS = ("F32", "BF16", "F16", "F64")
_LARGEST_JSON = 64 << 20
_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", "lm_head.weight"


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


class ModelFolder:
    """Opening one reads only the config. A hub model's weights are fetched when first asked for."""

    def __init__(self, model: str | Path) -> None:
        self.name = str(model)
        local = local_path(model)
        self._on_hub = local is None
        self.path = _model_in(local) if local else _download(self.name, _SMALL_FILES)
        if (self.path / "adapter_config.json").exists():
            raise QarlError(f"{self.name} holds a PEFT adapter. Merge it with `merge_and_unload`, and save the result.")
        self.raw_config = _read_json(self.path / "config.json")
        self.config = read_config(self.raw_config)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any((self.path / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise QarlError(f"{self.name} has no tokenizer. Save one beside the model with `save_pretrained`.")
        try:
            return AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise QarlError(f"the tokenizer of {self.name} cannot be loaded: {error!s:.300}") from None

    def decode(self, ids: list[int]) -> str:
        """Special tokens, and ids that the tokenizer does not have, give no text."""
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that `decode` leaves out, by their text."""
        return {token.content: id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every id that any of the model's files calls an end. Nothing else in generation_config.json is used."""
        generation = self.path / "generation_config.json"
        sources = [self.raw_config, _read_json(generation) if generation.exists() else {}]
        found = [self.tokenizer.eos_token_id, *(source.get("eos_token_id") for source in sources)]
        return frozenset(id for ids in found for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int))

    def value(self, name: str) -> Tensor:
        """One weight in its stored type, in memory of its own. No file stays mapped, so nothing is held twice."""
        result = None
        # Opening a file parses its whole header, so a layer's experts are read at one opening.
        for path, members in groupby(self._places[name], key=lambda place: place[0].file):
            with _opened(path) as file:
                for stored, piece in members:
                    tensor = file.get_tensor(stored.key)
                    result = torch.empty(self.config.shapes[name], dtype=tensor.dtype) if result is None else result
                    result[piece.part] = tensor[piece.stored_part]
        assert result is not None
        if not math.isfinite(sum(map(float, torch.aminmax(result)))):
            raise QarlError(f"{name} in {self.name} holds NaN or infinite values. Use an earlier copy of the model.")
        return result

    @cached_property
    def _places(self) -> dict[str, list[tuple[_Stored, Piece]]]:
        """Where each of our weights is stored. The files are checked against the config."""
        stored = {tensor.key: tensor for path in self._weight_files() for tensor in _contents(path)}
        # Writers keep either name of a tied weight, or both.
        tied_head = stored.pop(_HEAD, None) if self.config.tie_word_embeddings else None
        if tied_head and not _same(stored.setdefault(_EMBEDDING, tied_head), tied_head):
            raise QarlError(
                f"{_HEAD} in {self.name} differs from the embedding. Set tie_word_embeddings to false in config.json."
            )
        layout = self.config.layouts.of_checkpoint(list(stored))
        places = {
            name: [(self._find(piece, stored), piece) for piece in pieces(name, self.config.shapes, layout)]
            for name in self.config.shapes
        }
        used = {piece.stored for place in places.values() for _, piece in place}
        if unused := [key for key in stored if key not in used and not key.endswith("rotary_emb.inv_freq")]:
            raise QarlError(f"{self.name} holds {unused[0]}, which its config.json has no use for. Check the config.")
        return places

    def _find(self, piece: Piece, stored: dict[str, _Stored]) -> _Stored:
        tensor = stored.get(piece.stored)
        if tensor and tensor.shape == piece.stored_shape:
            return tensor
        found = f"has {piece.stored} of shape {tensor.shape}" if tensor else f"lacks {piece.stored}"
        raise QarlError(
            f"{self.name} {found}, and config.json implies {piece.stored_shape}. Check that they belong together."
        )

    def _weight_files(self) -> list[Path]:
        index = self.path / "model.safetensors.index.json"
        names, remedy = ["model.safetensors"], "Save it as safetensors: pickled weights are never loaded."
        if index.exists() and not (self.path / names[0]).exists():
            if not isinstance(listing := _read_json(index).get("weight_map"), dict):
                raise QarlError(f"{index} has no weight_map. Download or copy it again.")
            names, remedy = sorted({Path(str(name)).name for name in listing.values()}), "Download or copy it again."
        if self._on_hub and not all((self.path / name).exists() for name in names):
            _download(self.name, names, revision=self.path.name)
        for name in names:
            if not (self.path / name).exists():
                raise QarlError(f"{self.name} has no {name}. {remedy}")
        return [self.path / name for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise QarlError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _contents(path: Path) -> Iterator[_Stored]:
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            if header.get_dtype() not in _FLOATS:
                raise QarlError(f"{key} in {path} is {header.get_dtype()}. Use the unquantized model.")
            yield _Stored(path, key, tuple(header.get_shape()))


def _same(first: _Stored, second: _Stored) -> bool:
    with _opened(first.file) as one, _opened(second.file) as other:
        return first is second or torch.equal(one.get_tensor(first.key), other.get_tensor(second.key))


def local_path(model: str | Path) -> Path | None:
    """None if there is no such path, as for a hub name."""
    # pathlib's own methods raise on an unknown user, and on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def _model_in(path: Path) -> Path:
    if not path.is_dir():
        raise QarlError(f"{path} is a file. Name the model's folder.")
    if (path / "config.json").exists() or not (path / "config.toml").exists():
        return path
    if not (path / "model").is_dir():
        raise QarlError(
            f"the run in {path} has no model yet. Run its command again to finish it, "
            "or make a model of a checkpoint: qarl export RUN --checkpoint last --out FOLDER"
        )
    return path / "model"


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not re.fullmatch(r"\w[\w.-]{,95}(/\w[\w.-]{,95})?", name) or Path(name.partition("/")[0]).is_dir():
        raise QarlError(f"there is no model folder {name:.300}. Check the path, or give a hub name such as org/model.")
    try:
        with disable_progress_bars() if patterns is _SMALL_FILES else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.120}"
        raise QarlError(f"{name} is no folder, and the hub did not give it ({cause}). Check the name.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is larger than 64 MiB")
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
    except FileNotFoundError:
        raise QarlError(
            f"{path.parent} has no {path.name}. Name a model folder, a run folder or a hub model."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise QarlError(f"{path} cannot be read: {error}. Download or copy it again.") from None
    return value
