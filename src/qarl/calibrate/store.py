"""Calibrations on disk: the user's cache, and the copy that a run or a saved learner keeps."""

import logging
import os
from pathlib import Path
from typing import Any

import platformdirs
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qarl.distributed.ranks import Ranks
from qarl.errors import QarlError
from qarl.model.calibration import Calibration
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.plan import Plan
from qarl.model.saving import write_tensors
from qarl.run import files, origin
from qarl.run.identity import CALIBRATION, Identity, digest
from qarl.settings import user_path

logger = logging.getLogger(__name__)

# Raise this when calibration changes, so that older cache entries are not used.
_METHOD = 2


def with_checksum(tensors: dict[str, Tensor]) -> Calibration:
    parts: list[Any] = []
    for key, tensor in sorted(tensors.items()):
        parts.append(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        parts.append(tensor.flatten().view(torch.uint8).numpy())
    return Calibration(tensors, checksum=digest(parts))


def cache_entry(folder: ModelFolder, plan: Plan) -> Path:
    """Where the calibration of these weights for this plan is cached."""
    cache = user_path(os.environ.get("QARL_CACHE") or platformdirs.user_cache_dir("qarl"))
    schemes = [plan[name] for name in folder.config.projections]
    described = repr((_METHOD, folder.config, schemes, origin.weights_fingerprint(folder)))
    return cache / "calibration" / f"{digest([described.encode()])}.safetensors"


def read_cached(entry: Path) -> Calibration | None:
    """None if the entry is missing, is damaged, or was made for something else."""
    calibration, metadata = _read(entry)
    return calibration if metadata == _label(entry, calibration) else None


def write_cached(entry: Path, calibration: Calibration) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _write(entry, dict(calibration.tensors), _label(entry, calibration))
    except (OSError, SafetensorError) as error:
        logger.warning("the calibration is not cached (%s). Set QARL_CACHE to a folder that can be written.", error)


def read_copy(run: Path) -> Calibration:
    """The calibration that a run or a saved learner was trained with."""
    calibration, _ = _read(run / CALIBRATION)
    if calibration.checksum != Identity.read(run).fingerprints.get(origin.CALIBRATION_CHECKSUM):
        raise QarlError(
            f"{run / CALIBRATION} is missing or damaged, and the trained codes depend on it. Put back a copy. "
            "Without it, the weights can be exported with --format hf, and calibrated afresh."
        )
    return calibration


def write_copy(run: Path, calibration: Calibration, config: ModelConfig, ranks: Ranks) -> None:
    """All ranks call this together. The run's record must hold the calibration's checksum."""
    if calibration.checksum is None:
        return
    tensors = calibration.gathered(config, ranks)
    with files.writing(run / CALIBRATION):
        ranks.on_first(lambda: _write(run / CALIBRATION, tensors, {}))


def _label(entry: Path, calibration: Calibration) -> dict[str, str]:
    return {"key": entry.stem, "checksum": str(calibration.checksum)}


def _read(path: Path) -> tuple[Calibration, dict[str, str] | None]:
    """A file that cannot be read counts as empty, and so fails its checksum."""
    try:
        with safe_open(path, "pt") as file:
            # Clone, so that nothing stays mapped to a file that may change.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return with_checksum(tensors), file.metadata()
    except (OSError, SafetensorError):
        return with_checksum({}), None


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with files.new_file(path) as draft:
        write_tensors(draft, tensors, metadata)
