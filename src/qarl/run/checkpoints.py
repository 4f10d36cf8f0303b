"""Checkpoints: a folder of safetensors shards and a JSON manifest, all checksummed.

    checkpoints/step-000050/
        checkpoint.json
        shard-00001-model-00001-of-00002.safetensors
        shard-00001-model-00002-of-00002.safetensors

The first number in a shard's name is its rank's, counted from 1. The keys of checkpoint.json are:

    format      1. A newer format is refused
    step        the last step done
    score       its evaluation's score, or null
    state       the state that is not a tensor
    shards      each file's XXH3-128 checksum
    tensors     each tensor's type and shape, as in "float32[8, 5]"
    checksum    XXH3-128 of `json.dumps` of the other keys, in order

The folder is written under a name that ends in `.partial`, synced and renamed. All its checksums are verified before
any tensor is restored.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from qarl.distributed.ranks import ALONE, Ranks
from qarl.errors import QarlError
from qarl.run import files

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "checkpoint.json"


class _Damaged(Exception):
    pass


class Checkpoints:
    """All ranks call `save` and `restore` together. The rest is for one."""

    def __init__(self, folder: Path, ranks: Ranks = ALONE) -> None:
        self.folder, self._ranks = folder, ranks

    def paths(self) -> dict[int, Path]:
        return files.numbered(self.folder)

    def scores(self) -> dict[int, float]:
        scores = {}
        for step, manifest in self._manifests().items():
            if manifest["score"] is not None:
                scores[step] = manifest["score"]
        return scores

    def unreadable(self) -> list[Path]:
        """Those whose manifest, and with it their score, is lost."""
        readable = self._manifests()
        return [path for step, path in self.paths().items() if step not in readable]

    def best(self) -> int | None:
        """The step with the highest score, and of equals the latest."""
        scores = self.scores()
        return max(scores, key=lambda step: (scores[step], step), default=None)

    def save(self, step: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any], score: float | None) -> None:
        from qarl.run.shards import write_shards

        ranks = self._ranks
        with ranks.entered_on_first(files.new_folder(self.folder / files.step_name(step))) as draft:
            write_shards(draft, tensors, ranks)
            names = ranks.on_first(lambda: sorted(path.name for path in draft.iterdir()))
            checksums = self._checksums(draft, names)
            if None in checksums.values():
                raise OSError("one host cannot see the files that another has just written")
            manifest = {
                "format": FORMAT,
                "step": step,
                "score": float(score) if score is not None and math.isfinite(score) else None,
                "state": dict(state),
                "shards": checksums,
                "tensors": _describe(tensors),
            }
            ranks.on_first(lambda: (draft / MANIFEST).write_text(_manifest_text(manifest)))

    def amend(self, step: int, state: Mapping[str, Any], score: float) -> None:
        """Give a checkpoint the results of an evaluation that came after it was saved."""
        path = self.paths()[step]
        with suppress(_Damaged):
            manifest = _read_manifest(path) | {"score": score, "state": dict(state)}
            files.write_text(path / MANIFEST, _manifest_text(manifest))

    def prune(self, keep: int) -> None:
        paths, best = self.paths(), self.best()
        for step in list(paths)[:-keep]:
            if step != best:
                files.remove(paths[step])

    def restore(self, tensors: Mapping[str, Tensor]) -> tuple[int, dict[str, Any]] | None:
        """Fill `tensors` from the newest sound checkpoint, and give its step and state. None if there are none."""
        from qarl.run.shards import shard_reader

        damaged: dict[Path, str] = {}
        for path in reversed(self._ranks.on_first(self.paths).values()):
            try:
                manifest = self._verified(path)
            except _Damaged as damage:
                damaged[path] = str(damage)
                continue
            _check_fit(path, manifest["tensors"], tensors)
            shard_reader(path)(tensors)
            for newer, cause in damaged.items():
                logger.warning("%s is damaged (%s), so the run goes back to step %d.", newer, cause, manifest["step"])
                self._ranks.on_first(partial(files.remove, newer))
            return manifest["step"], manifest["state"]
        if damaged:
            causes = "; ".join(f"{path.name}: {cause}" for path, cause in damaged.items())
            raise QarlError(
                f"every checkpoint in {self.folder} is damaged ({causes}). Put back a copy, or use a new --out."
            )
        return None

    def read_newest(self, tensors: Mapping[str, Tensor]) -> tuple[int, dict[str, Any]]:
        """Like `restore`, for a folder that is not ours to change: a damaged checkpoint is refused, not removed."""
        from qarl.run.shards import shard_reader

        path = list(self._ranks.on_first(self.paths).values())[-1]
        try:
            manifest = self._verified(path)
        except _Damaged as damage:
            raise QarlError(f"{path} is damaged ({damage}). Put back a copy, or remove it.") from None
        _check_fit(path, manifest["tensors"], tensors)
        shard_reader(path)(tensors)
        return manifest["step"], manifest["state"]

    def reader(self, step: int, prefix: str, shapes: Mapping[str, tuple[int, ...]]) -> Callable[[str], Tensor]:
        """Reads the fp32 tensors under `prefix`, one at a time. Unlike `restore`, this changes nothing."""
        import torch

        from qarl.run.shards import shard_reader

        path = self.paths().get(step) or self.folder / files.step_name(step)
        try:
            saved = self._verified(path)["tensors"]
        except _Damaged as damage:
            raise QarlError(f"{path} is damaged ({damage}). Name another with --checkpoint.") from None
        wanted = {prefix + name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        _check_fit(path, {name: kind for name, kind in saved.items() if name.startswith(prefix)}, wanted)
        fill = shard_reader(path)

        def read(name: str) -> Tensor:
            tensor = torch.empty(shapes[name])
            try:
                fill({prefix + name: tensor})
            except FileNotFoundError:
                raise QarlError(f"{path} was removed while it was read. Stop the run, or name another.") from None
            return tensor

        return read

    def _manifests(self) -> dict[int, dict[str, Any]]:
        manifests = {}
        for step, path in self.paths().items():
            with suppress(_Damaged):
                manifests[step] = _read_manifest(path)
        return manifests

    def _verified(self, path: Path) -> dict[str, Any]:
        manifest = _read_manifest(path)
        for name, checksum in self._checksums(path, list(manifest["shards"])).items():
            if checksum != manifest["shards"][name]:
                raise _Damaged(f"{name} {'fails its checksum' if checksum else 'is missing'}")
        # torch's reader loads every safetensors file in the folder, whether or not it is ours.
        if strays := sorted({file.name for file in path.glob("*.safetensors")} - manifest["shards"].keys()):
            raise QarlError(f"{path} holds {strays[0]}, which is not part of the checkpoint. Remove that file.")
        return manifest

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, str | None]:
        """Each rank reads its share of the files."""
        own = names[self._ranks.share(len(names))]
        parts = self._ranks.on_each(lambda: {name: _file_checksum(folder / name) for name in own})
        return {name: checksum for part in parts for name, checksum in part.items()}


def _describe(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor's type and shape, as in "float32[8, 5]"."""
    described = {}
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        described[name] = f"{dtype}{list(tensor.shape)}"
    return described


def _manifest_text(manifest: Mapping[str, Any]) -> str:
    return json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest).encode())


def _file_checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise _Damaged(f"{MANIFEST} is missing or unreadable") from None
    if newer:
        raise QarlError(
            f"{path} has checkpoint format {manifest['format']}, and this qarl reads up to {FORMAT}. Upgrade qarl."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise _Damaged(f"{MANIFEST} fails its checksum")
    return manifest


def _check_fit(path: Path, saved: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    live = _describe(tensors)
    for name in {**saved, **live}:
        if saved.get(name) != live.get(name):
            raise QarlError(
                f"{path} does not fit this model: {name} is {saved.get(name, 'absent')} there and "
                f"{live.get(name, 'absent')} here. Use the model that the run began with."
            )
