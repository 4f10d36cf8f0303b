"""All that a run does around its steps: resuming, evaluating, logging, saving and stopping."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qarl.errors import QarlError, StepFailed
from qarl.learn.learner import Learner, Metrics
from qarl.model.saving import save_model
from qarl.run.folder import RunFolder
from qarl.run.logs import Row, strict
from qarl.run.progress import Progress, show_progress
from qarl.run.signals import StopRequest, deferred_stop
from qarl.training.advice import Adviser
from qarl.training.clock import Clock
from qarl.training.collapse import CollapseCheck
from qarl.training.dataset import Conversations, Dataset
from qarl.training.evaluator import Evaluator
from qarl.training.experience import Experience
from qarl.training.held_out_loss import HeldOutLoss
from qarl.training.metrics import experience_metrics, experience_rows, update_metrics
from qarl.training.rollback import Rollback
from qarl.training.settings import LoopSettings

logger = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], bool | None]


class TrainingRun:
    """Making one restores the newest checkpoint into the learner. Then run the loop inside `with run.going():`."""

    stop: StopRequest
    _progress: Progress
    _collapse: CollapseCheck

    def __init__(
        self,
        folder: RunFolder,
        learner: Learner,
        dataset: Dataset | Conversations,
        evaluator: Evaluator | HeldOutLoss,
        settings: LoopSettings,
        callback: Callback | None,
    ) -> None:
        self.clock = Clock()
        """Of the present step."""
        self._folder = folder
        self._ranks = folder.ranks
        self._state = learner.state
        self._dataset = dataset
        self._evaluator = evaluator
        self._callback = callback
        self._last_step = settings.total_steps(len(dataset.problems))
        self._adviser = Adviser(settings.compares_responses)
        self._rollback = Rollback(learner.state, several_updates=settings.updates_per_step > 1)

        if saved := folder.restore(self._state.tensors()):
            self._state.requantize()
            dataset.cursor = saved["cursor"]
            evaluator.examples = saved["examples"]
        self._learner = learner
        self._ended = folder.step == self._last_step
        self._mark_whole_step()

    @contextmanager
    def going(self) -> Iterator[None]:
        """Show progress and obey signals. However the block ends, the last whole step is saved."""
        with deferred_stop() as self.stop, show_progress(self._last_step, self._folder.step) as self._progress:
            try:
                yield
                self._finish()
            except BaseException as error:
                self._save_after(error)
                # A signal ends the wait for a reward that hangs, and that fails the step.
                failed_by_signal = isinstance(error, StepFailed) and self.stop.agreed(self._ranks)
                if not failed_by_signal:
                    raise
            stopped = self.stop.agreed(self._ranks)
        if stopped:
            self.stop.obey()

    def remaining_steps(self) -> Iterator[int]:
        """Each step to do, until the last one is done or the callback or a signal asks to stop."""
        folder = self._folder
        self._collapse = CollapseCheck(self._learner, self._dataset.problems[0][1])
        if self._evaluator.sets and folder.step == 0:
            metrics = self._evaluate(0)
            folder.record(0, metrics)
            self._progress.update(0, metrics)
        elif self._evaluator.is_due(folder.step, self._last_step):
            self._complete_evaluation()

        while not (self._ended or self.stop.agreed(self._ranks)):
            self.clock = Clock()
            self._progress.doing("training")
            if self._has_unsaved_step():
                self._rollback.keep()
            yield folder.step + 1

    def record(self, step: int, experience: Experience, advantages: Tensor, updates: list[Metrics]) -> None:
        """End a step of RL."""
        metrics = {"step": step, **experience_metrics(experience)}
        for name, value in update_metrics(updates).items():
            metrics.setdefault(name, value)  # A metric of a user's loss cannot replace one of ours.
        responses = experience_rows(step, experience, advantages, self._folder.settings.log_tokens)
        self.end_step(step, metrics, responses)

    def end_step(self, step: int, figures: Row, responses: Sequence[Row] = ()) -> None:
        """Check the weights, evaluate, log, and save if that is due."""
        self._collapse.check(step)
        metrics = {"step": step, **figures, **self.clock.metrics, "time/step": self.clock.elapsed()}
        try:
            if self._evaluator.is_due(step, self._last_step):
                metrics |= self._evaluate(step)
        except BaseException as error:
            # The step itself is whole. Resuming repeats its evaluation.
            if self._can_save_after(error):
                self._log(step, metrics, responses)
            raise
        self._log(step, metrics, responses)
        self._adviser.watch(metrics)
        if self._folder.save_is_due(step, self._evaluator.score(metrics)):
            self._save()
        self._ended = self._callback_ends_run(metrics) or step == self._last_step

    def _log(self, step: int, metrics: Row, responses: Sequence[Row]) -> None:
        self._folder.record(step, metrics, responses)
        self._mark_whole_step()
        self._progress.update(step, metrics)

    def _mark_whole_step(self) -> None:
        """Note where a checkpoint would resume from."""
        self._whole_step = self._folder.step
        self._whole_version = self._state.version
        self._whole_cursor = self._dataset.cursor

    def _evaluate(self, step: int) -> Row:
        self._progress.doing("evaluating")
        return self._evaluator.evaluate(step)

    def _complete_evaluation(self) -> None:
        """Evaluate the last logged step, if its line lacks any set."""
        step = self._folder.step
        if not self._evaluator.has_covered(self._folder.history()[-1]):
            metrics = self._evaluate(step)
            self._folder.amend(metrics)
            self._progress.update(step, metrics)
            self._save()

    def _callback_ends_run(self, metrics: Row) -> bool:
        """If the callback raises on one rank, all ranks save and stop."""
        ends, failure = False, None
        try:
            ends = bool(self._callback and self._callback(strict(metrics)))
        except BaseException as error:
            if self._is_second_interrupt(error):
                raise
            failure = error
        if self._ranks.any(failure is not None):
            self._save_last_whole_step()
            raise failure or QarlError("the callback failed on another rank. See its error there.")
        return self._ranks.any(ends)

    def _finish(self) -> None:
        if self._folder.step == 0:
            return
        # The callback can make a step the last after it was logged.
        if self._ended:
            self._complete_evaluation()
        self._save()
        if self._ended:
            self._folder.publish_model(self._write_model)

    def _save(self) -> None:
        self._progress.doing("saving")
        state = {"cursor": self._whole_cursor, "examples": self._evaluator.examples}
        logged = [row for row in self._folder.history() if row["step"] == self._whole_step]
        score = self._evaluator.score(logged[-1])
        self._folder.save(self._whole_step, self._state.tensors(), state, score)

    def _write_model(self, out: Path) -> None:
        save_model(out, self._state.folder, self._state.masters.value, torch.float32, self._ranks)

    def _is_second_interrupt(self, error: BaseException) -> bool:
        """Ctrl-C after a first signal means "stop at once"."""
        return isinstance(error, KeyboardInterrupt) and self.stop.signal is not None

    def _can_save_after(self, error: BaseException) -> bool:
        """Saving takes all ranks, and only `StepFailed` is sure to have reached them all."""
        if self._is_second_interrupt(error):
            return False
        return self._ranks.size == 1 or isinstance(error, StepFailed)

    def _save_after(self, error: BaseException) -> None:
        if self._can_save_after(error):
            self._save_last_whole_step()

    def _has_unsaved_step(self) -> bool:
        return self._whole_step > 0 and self._whole_step not in self._folder.saved_steps()

    def _save_last_whole_step(self) -> None:
        """A failure here is only warned of, so that it does not hide the one that ended the run."""
        if not self._has_unsaved_step():
            return
        step = self._whole_step
        if not self._rollback.go_back_to(self._whole_version):
            logger.warning("step %d cannot be saved, since the failed step had already changed the weights.", step)
            return
        try:
            self._save()
        except Exception as error:
            logger.warning("step %d could not be saved: %s", step, error)
        else:
            logger.info("Saved step %d, the last whole one.", step)
