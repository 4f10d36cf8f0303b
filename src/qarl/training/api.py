"""`qarl.train`: check everything that is cheap to check, then load the model and run the loop."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qarl.data.loading import ProblemSet, load_evaluation, load_training, save_sources
from qarl.data.overlap import warn_of_overlap
from qarl.data.prompts import encode_problems, prompt_room
from qarl.distributed.ranks import Ranks, launched_ranks
from qarl.errors import QarlError
from qarl.rewards.rewarder import Rewarder
from qarl.run.folder import RunFolder
from qarl.run.logs import Row
from qarl.run.notes import notes_shown
from qarl.settings import user_path
from qarl.training.recipes import resolve
from qarl.training.settings import TrainSettings

if TYPE_CHECKING:
    from qarl.training.loop import Callback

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
    with launched_ranks(settings.device) as ranks:
        return _check_and_train(settings, callback, ranks)


def _check_and_train(settings: TrainSettings, callback: Callback | None, ranks: Ranks) -> tuple[Run, Examples]:
    training = load_training(settings, settings.needs_answer)
    evaluation = load_evaluation(settings, settings.needs_answer, training)
    warn_of_overlap(training, evaluation)
    ranks.require_same({"evaluation data": {name: each.fingerprint for name, each in evaluation.items()}})
    config = settings.model_dump(exclude={"data", "eval_data"}) | {"out": user_path(settings.out).absolute()}
    fingerprints = {"training data (--data)": training.fingerprint}
    with (
        RunFolder.open(settings, config, settings.fixed(), fingerprints, settings.defaults(), ranks) as run,
        Rewarder(settings) as rewarder,
    ):
        for problem_set in (training, *evaluation.values()):
            rewarder.check(problem_set.problems, settings.max_new_tokens)
        run.add_settings(lambda: save_sources(settings, run.path / "data"))
        examples = _load_and_train(settings, training, evaluation, rewarder, run, callback)
        return Run(run.path, run.history()), examples


def _load_and_train(
    settings: TrainSettings,
    training: ProblemSet,
    evaluation: dict[str, ProblemSet],
    rewarder: Rewarder,
    run: RunFolder,
    callback: Callback | None,
) -> Examples:
    # Torch takes seconds to import, so it waits until the settings, the data and the folder have passed.
    from qarl.model.folder import ModelFolder
    from qarl.training.changes import check_changes, check_hosts
    from qarl.training.evaluator import Evaluator
    from qarl.training.loop import run_loop
    from qarl.training.memory import check_memory
    from qarl.training.trainer import Trainer

    folder = ModelFolder(settings.model)
    room = prompt_room(folder.config.positions, settings.max_new_tokens)
    check_hosts(settings, folder, run.ranks)
    if settings.memory_check:
        # The config alone can show that no prompts would fit. The trainer checks again with the real ones.
        check_memory(folder.config, settings, longest_prompt=1, ranks=run.ranks)
    problems = encode_problems(training, folder.tokenizer, settings, room)
    sets = {name: encode_problems(each, folder.tokenizer, settings, room) for name, each in evaluation.items()}
    steps = settings.total_steps(len(problems))
    run.check_length(steps)
    logger.info("Loading %s in %s.", settings.model, settings.scheme)
    trainer = Trainer(settings, folder, problems, rewarder, run.ranks)
    evaluator = Evaluator(trainer.engine, rewarder, sets, settings, run.ranks)
    with closing(trainer.sampler):
        check_changes(run, trainer)
        run_loop(trainer, evaluator, run, steps, callback)
    return evaluator.examples
