"""`qarl.train`: check everything that is cheap to check, then load the model and run the loop."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qarl.data.loading import load_evaluation, load_training, save_sources
from qarl.data.overlap import warn_of_overlap
from qarl.distributed.ranks import Ranks, launched_ranks
from qarl.episodes.host import open_host
from qarl.errors import QarlError
from qarl.rewards.check import check_reward
from qarl.rewards.rewarder import Rewarder
from qarl.run.folder import RunFolder
from qarl.run.identity import stored_settings
from qarl.run.logs import Row
from qarl.run.notes import notes_shown
from qarl.sample.policy_settings import with_own_scheme
from qarl.settings import user_path
from qarl.training.changes import check_data
from qarl.training.recipes import resolve
from qarl.training.settings import TrainSettings

if TYPE_CHECKING:
    from qarl.training.run import Callback

logger = logging.getLogger(__name__)

Examples = dict[str, list[Row]]


@dataclass(frozen=True)
class Run:
    path: Path
    """The run folder."""
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def train(recipe: str | Path | None = None, *, callback: Callback | None = None, **settings: Any) -> Run:
    """Train, or resume the run in `out`. `settings` are the flags of `qarl train`, and override the recipe.

    `callback` gets each step's metrics. If it returns True, that step is the last. Ctrl-C saves a checkpoint and then
    raises KeyboardInterrupt.
    """
    if callback is not None and not callable(callback):
        raise QarlError(f"callback cannot be {callback!r:.80}. Give a function that takes a step's metrics.")
    with notes_shown(unless_configured=True):
        return run_training(resolve(recipe, settings), callback)[0]


def run_training(settings: TrainSettings, callback: Callback | None = None) -> tuple[Run, Examples]:
    """The run, and its examples of responses before and after."""
    # Ranks meet first, so that the others notice when one of them fails.
    with launched_ranks(settings.hardware.device) as ranks:
        if settings.is_supervised:
            return _check_and_fine_tune(settings, callback, ranks), {}
        return _check_and_train(settings, callback, ranks)


def _check_and_train(settings: TrainSettings, callback: Callback | None, ranks: Ranks) -> tuple[Run, Examples]:
    needs_answer = settings.rewards.needs_answer
    # Data that a run has already trained on is not refused by a check that is newer than the run.
    resuming = bool(stored_settings(user_path(settings.run.out)))
    are_games = settings.episodes.environment is not None
    training = load_training(settings.data, needs_answer, resuming=resuming, keep_repeats=are_games)
    evaluation = load_evaluation(settings.data, needs_answer, training, resuming=resuming)
    warn_of_overlap(training, evaluation, are_games)

    settings = _with_models_scheme(settings)
    with (
        _open_folder(settings, ranks) as folder,
        open_host(settings.episodes, settings.rewards) as host,
        Rewarder(settings.rewards, environment_rewards=bool(host and host.description.has_reward)) as rewarder,
    ):
        if not are_games:
            rewarder.check_without_environment(training.problems)
        data_was_reread = check_data(folder, training, evaluation)
        for problem_set in (training, *evaluation.values()):
            rewarder.check(problem_set.problems, settings.sampling.max_new_tokens)
        for warning in check_reward(rewarder, training.problems, graders_only=True).warnings:
            logger.warning("%s", warning)

        # Torch takes seconds to import, so it waits until the settings, the data and the folder have passed.
        from qarl.training.assemble import load_and_train

        examples = load_and_train(settings, training, evaluation, rewarder, host, folder, callback, data_was_reread)
        return Run(folder.path, folder.history()), examples


def _check_and_fine_tune(settings: TrainSettings, callback: Callback | None, ranks: Ranks) -> Run:
    if unused := settings.unused_by_sft():
        logger.warning("--objective sft samples and grades nothing, so these are unused: %s.", ", ".join(unused))
    training = load_training(settings.data, supervised=True)
    evaluation = load_evaluation(settings.data, training=training, supervised=True)
    warn_of_overlap(training, evaluation)

    settings = _with_models_scheme(settings)
    with _open_folder(settings, ranks) as folder:
        check_data(folder, training, evaluation)
        from qarl.training.sft import load_and_fine_tune

        load_and_fine_tune(settings, training, evaluation, folder, callback)
        return Run(folder.path, folder.history())


def _with_models_scheme(settings: TrainSettings) -> TrainSettings:
    """A quantized checkpoint is trained in its own scheme, unless another is given."""
    given = settings.quant.model_dump(exclude_unset=True)
    return replace(settings, quant=settings.quant.parse(with_own_scheme(settings.loop.model, given)))


@contextmanager
def _open_folder(settings: TrainSettings, ranks: Ranks) -> Iterator[RunFolder]:
    # The data's sources are added later, since rows from Python are first written into the folder.
    config = settings.to_store(exclude={"data", "eval_data"})
    config["out"] = user_path(settings.run.out).absolute()
    with RunFolder.open(settings.run, config, settings.fixed(), settings.defaults(), ranks) as folder:
        folder.add_settings(lambda: save_sources(settings.data, folder.path / "data"))
        yield folder
