"""A saved learner: a model folder that also holds a record of its settings and one checkpoint, as a run does."""

import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from qarl.calibrate.store import write_copy
from qarl.errors import QarlError
from qarl.learn.objectives import OBJECTIVES
from qarl.learn.settings import LearnerSettings
from qarl.learn.state import LearnerState
from qarl.model.folder import ModelFolder
from qarl.model.saving import save_model
from qarl.run import files
from qarl.run.checkpoints import Checkpoints
from qarl.run.identity import CALIBRATION, RECORD, Identity, stored_settings
from qarl.run.origin import CALIBRATION_CHECKSUM, describe_origin, first_model
from qarl.sample.policy_settings import inherited
from qarl.settings import user_path
from qarl.user_code import UNREPEATABLE, function_name

logger = logging.getLogger(__name__)

_REMEDY = "Free some space, or name another folder."
# A checkpoint fits only a learner with the same values of these.
_SHAPING = ("optimizer", "lora_rank")
# What an earlier save wrote, and the next may write under another name.
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|step-\d+")


@dataclass(frozen=True)
class Start:
    """Where a learner begins."""

    folder: ModelFolder
    checkpoints: Path | None = None
    """If set, the newest of these replaces what is trained."""
    run: Path | None = None
    """The run or saved learner whose calibration is kept. By default that is the model's own folder."""


def find_start(model: str | os.PathLike[str], settings: LearnerSettings) -> Start:
    path = user_path(model)
    stored = stored_settings(path)
    if not stored or not Checkpoints(path / "checkpoints").paths():
        return Start(ModelFolder(os.fspath(model)))
    values = settings.values()
    if changed := [name for name in _SHAPING if stored[name] != values[name]]:
        logger.warning("%s was trained with another %s, so its optimizer's state is not used.", path, changed[0])
        return Start(ModelFolder(path))

    # Adapters are added to the first model, and a KL penalty measures the distance from it.
    needs_first_weights = bool(settings.update.lora_rank or (stored["kl_coef"] and settings.objective.kl_coef))
    has_model = (path / "config.json").exists() or (path / "model").is_dir()
    if has_model and not needs_first_weights:
        return Start(ModelFolder(path), path / "checkpoints")
    return Start(first_model(Identity.read(path), needs_first_weights), path / "checkpoints", run=path)


def settings_for(model: str | os.PathLike[str], given: dict[str, Any]) -> LearnerSettings:
    """`given`, and a folder's own values of the rest."""
    names = set(LearnerSettings.fields())
    # A schedule belongs to its rate, and a correction to its objective.
    if "lr" in given:
        names -= {"warmup_steps", "decay_steps", "min_lr"}
    if "objective" in given:
        names -= {"correction"}
    settings = LearnerSettings.parse(inherited(model, names, given))
    objective = settings.objective.objective
    if "objective" in given or objective in OBJECTIVES:
        return settings
    # A file that a folder names is never run unasked, so keep only its function's name.
    return settings.changed(objective=UNREPEATABLE + function_name(objective))


def restore(start: Start, state: LearnerState) -> int:
    """Load the start's checkpoint, if it has one. Gives the steps that the learning rate's schedule has taken."""
    if start.checkpoints is None:
        return 0
    steps, values = Checkpoints(start.checkpoints, state.ranks).read_newest(state.tensors())
    state.version = values.get("version", 0)
    state.requantize()
    return steps


def save(folder: str | os.PathLike[str], state: LearnerState, settings: LearnerSettings, steps: int) -> Path:
    """The folder is replaced in one move, so it never holds parts of two saves."""
    path, ranks = user_path(folder).resolve(), state.ranks
    needs_first_weights = bool(settings.update.lora_rank or settings.objective.kl_coef)
    with files.writing(path, _REMEDY):
        ranks.on_first(lambda: _refuse_to_replace(path, state.folder if needs_first_weights else None))
        model, fingerprints = describe_origin(state.folder, needs_first_weights)
        if state.calibration.checksum:
            fingerprints[CALIBRATION_CHECKSUM] = state.calibration.checksum
        identity = Identity(to_jsonable_python({"model": model, **settings.to_store()}), fingerprints)
        with ranks.entered_on_first(files.new_folder(path)) as draft:
            save_model(draft, state.folder, state.masters.value, torch.float32, ranks)
            Checkpoints(draft / "checkpoints", ranks).save(steps, state.tensors(), {"version": state.version}, None)
            write_copy(draft, state.calibration, state.folder.config, ranks)
            ranks.on_first(lambda: identity.write_record(draft))
            ranks.on_first(lambda: _keep_other_files(path, draft))
    return path


def _refuse_to_replace(path: Path, needed: ModelFolder | None) -> None:
    files.recover(path)
    if not path.exists():
        return
    if not path.is_dir():
        raise QarlError(f"{path} is a file. Name a new or empty folder.")
    if path == Path.cwd().resolve() or path in Path.cwd().resolve().parents:
        raise QarlError(f"{path} is the working folder or holds it, and saving replaces a folder. Name a new one.")
    is_saved_learner = (path / RECORD).is_file() and not Identity.read(path).is_run
    if any(path.iterdir()) and not is_saved_learner:
        raise QarlError(f"{path} holds other files than a saved learner's. Name a new or empty folder.")
    if needed and needed.path.resolve().is_relative_to(path):
        raise QarlError(f"{path} holds the model that this learner began with, and still needs. Name another folder.")


def _keep_other_files(old: Path, new: Path) -> None:
    """Copy what the user has added to an earlier save."""
    for entry in old.iterdir() if old.exists() else []:
        if entry.name == "checkpoints":
            _keep_other_files(entry, new / entry.name)
        elif _WEIGHT_FILES.fullmatch(entry.name) or entry.name == CALIBRATION or (new / entry.name).exists():
            continue
        elif entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)
