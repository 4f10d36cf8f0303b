"""Reading a model's safetensors files, and checking them against its config."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import EMBEDDING, LM_HEAD, ModelConfig
from qarl.model.layouts import Piece, pieces

_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class _StoredTensor(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]


class StoredWeights:
    def __init__(self, files: list[Path], config: ModelConfig, model_name: str) -> None:
        """Refuses a tensor that is missing, misshapen or unused."""
        self._config = config
        self._model_name = model_name
        self._stored: dict[str, _StoredTensor] = {}
        for file in files:
            for tensor in _list_tensors(file):
                self._stored[tensor.name] = tensor
        if config.tie_word_embeddings:
            self._merge_tied_head()

        layout = config.layouts.of_checkpoint(list(self._stored))
        self._pieces = {name: pieces(name, config.shapes, layout) for name in config.shapes}
        used = set()
        for weight_pieces in self._pieces.values():
            for piece in weight_pieces:
                self._check_shape(piece)
                used.add(piece.stored)
        for name in self._stored:
            # Old checkpoints hold RoPE's frequencies, which follow from the config.
            if name not in used and not name.endswith("rotary_emb.inv_freq"):
                raise QarlError(f"{model_name} holds {name}, which its config.json has no use for. Check the config.")

    def read(self, name: str) -> Tensor:
        """One weight in its stored type, in memory of its own. No file stays mapped, so nothing is held twice."""
        weight = None
        # Opening a file parses its whole header, so a layer's experts are read at one opening.
        for path, pieces_in_file in groupby(self._pieces[name], key=lambda piece: self._stored[piece.stored].file):
            with _open(path) as file:
                for piece in pieces_in_file:
                    tensor = file.get_tensor(self._stored[piece.stored].name)
                    if weight is None:
                        weight = torch.empty(self._config.shapes[name], dtype=tensor.dtype)
                    weight[piece.part] = tensor[piece.stored_part]
        assert weight is not None
        lowest, highest = torch.aminmax(weight)
        if not math.isfinite(lowest) or not math.isfinite(highest):
            raise QarlError(
                f"{name} in {self._model_name} holds NaN or infinite values. Use an earlier copy of the model."
            )
        return weight

    def _merge_tied_head(self) -> None:
        """A tied weight may be stored as the embedding, as the head, or as both."""
        head = self._stored.pop(f"{LM_HEAD}.weight", None)
        if head is None:
            return
        embedding = self._stored.setdefault(f"{EMBEDDING}.weight", head)
        if embedding is not head and not _equal(embedding, head):
            raise QarlError(
                f"{head.name} in {self._model_name} differs from the embedding. "
                "Set tie_word_embeddings to false in config.json."
            )

    def _check_shape(self, piece: Piece) -> None:
        tensor = self._stored.get(piece.stored)
        if tensor and tensor.shape == piece.stored_shape:
            return
        fault = f"has {piece.stored} of shape {tensor.shape}" if tensor else f"lacks {piece.stored}"
        raise QarlError(
            f"{self._model_name} {fault}, and config.json implies {piece.stored_shape}. "
            "Check that they belong together."
        )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise QarlError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _list_tensors(path: Path) -> Iterator[_StoredTensor]:
    with _open(path) as file:
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            if header.get_dtype() not in _FLOAT_TYPES:
                raise QarlError(f"{name} in {path} is {header.get_dtype()}. Use the unquantized model.")
            yield _StoredTensor(path, name, tuple(header.get_shape()))


def _equal(first: _StoredTensor, second: _StoredTensor) -> bool:
    with _open(first.file) as first_file, _open(second.file) as second_file:
        return torch.equal(first_file.get_tensor(first.name), second_file.get_tensor(second.name))
