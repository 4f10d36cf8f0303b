"""What can differ between two commands of one run, or between its hosts, while its settings are the same."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from qarl.data.loading import ProblemSet
from qarl.errors import QarlError
from qarl.run.folder import RunFolder
from qarl.run.identity import digest
from qarl.training.settings import TrainSettings
from qarl.user_code import function_file

if TYPE_CHECKING:
    from qarl.evaluate.grading import Encoded

logger = logging.getLogger(__name__)

# Keys of the run's record.
_DATA = "training data (--data)"
_PROMPTS = "model's tokenizer or chat template"
_BEGAN = "began"


def first_date(folder: RunFolder) -> datetime:
    """When the run began. A chat template that writes today's date gets this one, so that its prompts stay the same."""
    began = folder.remembered(_BEGAN) or folder.ranks.on_first(lambda: datetime.now().isoformat(timespec="seconds"))
    folder.remember(_BEGAN, began)
    return datetime.fromisoformat(began)


def check_data(folder: RunFolder, training: ProblemSet, evaluation: dict[str, ProblemSet]) -> bool:
    """Refuse other training data. True if the data differs only because the first release read it in another way."""
    if folder.ranks.size > 1:
        evaluated = {name: problems.fingerprint for name, problems in evaluation.items()}
        folder.ranks.require_same({"evaluation data": evaluated, _DATA: training.fingerprint})
    if not folder.has_changed(_DATA, training.fingerprint):
        return False
    if _is_from_first_release(folder) and training.new_readings:
        _warn_of_new_rules("reads the training data", training.new_readings)
        return True
    raise QarlError(
        f"the {_DATA} has changed since the run in {folder.path} began. "
        "Put it back to resume the run, or use a new --out to start another."
    )


def check_prompts(
    folder: RunFolder, model: str, problems: Encoded, data_was_reread: bool, new_encodings: Callable[[], list[str]]
) -> None:
    """Refuse another tokenizer or chat template under the same name."""
    fingerprint = digest(repr(ids).encode() for _, ids in problems)
    folder.ranks.require_same({"tokenizer or chat template": fingerprint})
    if not folder.has_changed(_PROMPTS, fingerprint):
        return
    changes = new_encodings() if _is_from_first_release(folder) else []
    if changes:
        _warn_of_new_rules("encodes the prompts", changes)
    elif not data_was_reread:
        raise model_changed(folder, model, "tokenizer or chat template")


def warn_of_changes(folder: RunFolder, settings: TrainSettings, device: str) -> None:
    """These may be needed to rescue a run, as a mended reward is, so they are not refused."""
    fingerprints = {
        "--micro-batch-tokens": str(settings.update.micro_batch_tokens),
        "--device": device,
        "the number of ranks": str(folder.ranks.size),
    }
    functions = [("reward", reward) for reward in settings.rewards.reward]
    functions += [("objective", settings.objective.objective), ("advantage", settings.loop.advantage or "")]
    functions += [("tool or environment", code) for code in settings.episodes.user_code]
    for role, function in functions:
        if file := function_file(function):
            fingerprints[f"{role} file {file}"] = digest([Path(file).read_bytes()])
    for name, fingerprint in fingerprints.items():
        warn_if_changed(folder, name, fingerprint)


def warn_if_changed(folder: RunFolder, name: str, fingerprint: str) -> None:
    if folder.has_changed(name, fingerprint):
        logger.warning("%s has changed. The run goes on, but may no longer equal an unbroken one.", name)


def model_changed(folder: RunFolder, model: str, part: str) -> QarlError:
    return QarlError(
        f"the {part} of --model {model} changed after the run in {folder.path} began. "
        "Put the earlier model back to resume the run, or use a new --out to start another."
    )


def _is_from_first_release(folder: RunFolder) -> bool:
    """Every later release records when a run began."""
    return folder.remembered(_BEGAN) is None


def _warn_of_new_rules(activity: str, changes: list[str]) -> None:
    logger.warning(
        "this qarl %s differently from the one that began the run, which goes on with the new prompts and answers. %s",
        activity,
        " ".join(changes),
    )
