"""The run folder, as the training loop sees it: open, restore, then record and save, then publish the model."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self

from pydantic_core import to_jsonable_python

from qarl.distributed.ranks import ALONE, Ranks, T
from qarl.errors import QarlError
from qarl.records import OUTDATED
from qarl.run import files
from qarl.run.checkpoints import Checkpoints
from qarl.run.identity import CALIBRATION, CONFIG, RECORD, Identity
from qarl.run.lock import LOCK, hold
from qarl.run.logs import Logs, strict
from qarl.run.report.page import REPORT, write_report
from qarl.run.settings import RunSettings
from qarl.run.trackers import KINDS, Trackers
from qarl.settings import flag, user_path

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_LENGTHS = {"steps", "epochs"}
_REPORT_PAUSE = 10.0
_REPORT_TIME_SHARE = 0.01


_P = ParamSpec("_P")


def _on_first_rank(method: Callable[Concatenate[RunFolder, _P], T]) -> Callable[Concatenate[RunFolder, _P], T]:
    """The method runs on rank 0 alone, and every rank gets its result or its error."""

    @functools.wraps(method)
    def shared(run: RunFolder, /, *arguments: _P.args, **keywords: _P.kwargs) -> T:
        return run.ranks.on_first(lambda: method(run, *arguments, **keywords))

    return shared


class RunFolder:
    """All ranks make the same calls. Rank 0 alone touches the files, but for each rank's part of a checkpoint."""

    def __init__(self, settings: RunSettings, identity: Identity, ranks: Ranks) -> None:
        self.path, self.ranks = user_path(settings.out), ranks
        self.step = 0
        """The last step done: the checkpoint's after `restore`, then the last one recorded."""
        self.settings = settings
        self._identity = identity
        self._earlier_fingerprints: Mapping[str, str] = {}
        self._logs = Logs(self.path)
        self._checkpoints = Checkpoints(self.path / "checkpoints", ranks)
        self._trackers = Trackers(settings.trackers)
        self._late_settings: Callable[[], Mapping[str, Any]] = dict
        self._restored = False
        self._report_due = -math.inf

    @classmethod
    @contextmanager
    def open(
        cls,
        settings: RunSettings,
        config: Mapping[str, Any],
        fixed: Collection[str],
        defaults: Mapping[str, Any],
        ranks: Ranks = ALONE,
    ) -> Iterator[Self]:
        """Hold `settings.out`, or refuse it. Nothing in it changes before `restore`, and torch is not imported.

        `config` is every setting, and `fixed` names those that a resumed run must keep. `defaults` stands in for the
        ones that an earlier version did not have.
        """
        run = cls(settings, Identity(to_jsonable_python(dict(config)), {}), ranks)
        with ranks.entered_on_first(hold(run.path)):
            run._check_ranks_agree()
            with files.writing(run.path, "Choose another --out."):
                run._check_resumable(set(fixed) - _LENGTHS, to_jsonable_python(dict(defaults)))
            failed = True
            try:
                yield run
                failed = False
            finally:
                if ranks.rank == 0:
                    run._close(failed)

    @_on_first_rank
    def check_length(self, steps: int) -> None:
        """Refuse to end before a step already done. `open` checks `steps`; call this for a length given in epochs."""
        self._check_length(steps)

    @_on_first_rank
    def has_changed(self, name: str, fingerprint: str) -> bool:
        """Compare a fingerprint with the last command's. `restore` records the new one."""
        self.remember(name, fingerprint)
        return self._earlier_fingerprints.get(name, fingerprint) != fingerprint

    @_on_first_rank
    def remembered(self, name: str) -> str | None:
        """What the last command recorded under `name`. None in a new run."""
        return self._earlier_fingerprints.get(name)

    def remember(self, name: str, value: str) -> None:
        """Have `restore` record a value for the next command."""
        self._identity = replace(self._identity, fingerprints={**self._identity.fingerprints, name: value})

    def add_settings(self, make: Callable[[], Mapping[str, Any]]) -> None:
        """Have `restore` call `make` for more settings to record. It may write files: the folder is a run by then."""
        self._late_settings = make

    def restore(self, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Begin or resume. Fills `tensors` in place from the newest sound checkpoint and returns its state, if any."""
        with files.writing(self.path):
            checkpoint = self._checkpoints.restore(tensors)
            self.step, state = checkpoint or (0, None)
            self._begin_at(self.step + 1 if checkpoint else 0)
        # Rank 0 set this in `_begin_at`, before it changed the folder. The other ranks set it here.
        self._restored = True
        return state

    def record(self, step: int, metrics: Mapping[str, Any], rollouts: Iterable[Mapping[str, Any]] = ()) -> None:
        """Log a step, once, and before its checkpoint."""
        self.step = step
        self._record(step, metrics, rollouts)

    @_on_first_rank
    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Add metrics to the last step that was recorded."""
        with files.writing(self.path):
            self._logs.amend(metrics)
        self._trackers.log(self.step, strict(metrics))

    @_on_first_rank
    def record_evaluation(self, step: int, responses: Iterable[Mapping[str, Any]]) -> None:
        with files.writing(self.path):
            self._logs.write_evaluation(step, responses)

    @_on_first_rank
    def evaluation(self, step: int) -> list[dict[str, Any]]:
        """The responses of a step's evaluation, if they were kept."""
        return list(self._logs.evaluation(step))

    @_on_first_rank
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, those of earlier processes too."""
        return list(self._logs.metrics())

    @_on_first_rank
    def save_is_due(self, step: int, score: float | None = None) -> bool:
        """True every `save_every` steps, and when `score` is the best so far."""
        every = self.settings.save_every
        if step == 0 or every == 0:
            return False
        if step % every == 0:
            return True
        return score is not None and score > max(self._checkpoints.scores().values(), default=-math.inf)

    @_on_first_rank
    def saved_steps(self) -> list[int]:
        return list(self._checkpoints.paths())

    def save(
        self, step: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any], score: float | None = None
    ) -> None:
        """Write the checkpoint of `step`, unless it is there. `state` is JSON data; a higher `score` is better."""
        assert self._restored, "restore comes first"
        with files.writing(self._checkpoints.folder):
            if step not in self.saved_steps():
                self._checkpoints.save(step, tensors, state, score)
                self.ranks.on_first(self._mark_model_outdated)
            elif score is not None and step not in self.ranks.on_first(self._checkpoints.scores):
                self.ranks.on_first(lambda: self._checkpoints.amend(step, state, score))
            self.ranks.on_first(lambda: self._checkpoints.prune(self.settings.keep_checkpoints))

    def publish_model(self, write: Callable[[Path], object]) -> Path:
        """Replace model/ with what `write` puts in the empty folder that it is given. `save` comes first."""
        model = self.path / "model"
        with files.writing(model), self.ranks.entered_on_first(files.new_folder(model)) as draft:
            write(draft)
        self.ranks.on_first(lambda: files.remove(self.path / OUTDATED))
        return model

    @_on_first_rank
    def _begin_at(self, next_step: int) -> None:
        files.sweep(self.path)
        files.sweep(self._checkpoints.folder)
        self._checkpoints.prune(self.settings.keep_checkpoints)
        self._restored = True
        self._logs.cut_after(next_step - 1)
        if next_step and all(row["step"] != self.step for row in self._logs.metrics()):
            logger.warning("metrics.jsonl has lost step %d, so its line will hold nothing else.", self.step)
            self._logs.append(self.step, {}, [])
        self._identity.write(self.path)
        if late := self._late_settings():
            self._identity = replace(self._identity, settings={**self._identity.settings, **late})
            self._identity.write(self.path)
        if next_step:
            logger.info("Resuming the run in %s after step %d.", self.path, self.step)
        self._trackers.start(self.path, self._identity, next_step)

    @_on_first_rank
    def _record(self, step: int, metrics: Mapping[str, Any], rollouts: Iterable[Mapping[str, Any]]) -> None:
        assert self._restored, "restore comes first"
        with files.writing(self.path):
            self._logs.append(step, metrics, rollouts)
        self._trackers.log(step, strict(metrics))
        if time.monotonic() >= self._report_due:
            self._write_report()

    def _mark_model_outdated(self) -> None:
        if (self.path / "model").exists():
            (self.path / OUTDATED).touch()

    def _check_ranks_agree(self) -> None:
        settings = {flag(name): value for name, value in self._identity.settings.items()}
        self.ranks.require_same(settings)
        seen = self.ranks.gather((self.path / LOCK).exists())
        if not all(seen):
            raise QarlError(
                f"rank {seen.index(False)} cannot see {self.path}. Put --out on a file system that all hosts share."
            )

    def _check_length(self, steps: int) -> None:
        done = self._steps_done()
        if steps < done:
            raise QarlError(
                f"the run in {self.path} has already done {done} steps, more than the {steps} asked for. "
                f"Give --steps {done} or more, or a new --out."
            )

    def _steps_done(self) -> int:
        logged = [row["step"] for row in self._logs.metrics()]
        return max([0, *self._checkpoints.paths(), *logged])

    def _has_trained(self) -> bool:
        return self._steps_done() > 0 or bool(self._checkpoints.paths()) or (self.path / "model").exists()

    @_on_first_rank
    def _check_resumable(self, fixed: Collection[str], defaults: Mapping[str, Any]) -> None:
        files.recover(self.path / "model")
        if not self._has_trained():
            return
        if (self.path / "model").exists() and not self._checkpoints.paths():
            raise QarlError(f"{self.path} holds a finished run with no checkpoint to resume from. Use a new --out.")
        earlier = Identity.read(self.path)
        if not earlier.is_run:
            raise QarlError(f"{self.path} holds a saved learner, not a run. Give it to --model, and use a new --out.")
        earlier.refuse_changes(self._identity, fixed, defaults, self.path)
        self._identity = replace(self._identity, id=earlier.id)
        self._earlier_fingerprints = earlier.fingerprints
        config = self._identity.settings
        if config.get("steps") is not None and config.get("epochs") is None:
            self._check_length(config["steps"])

    def _write_report(self) -> None:
        started = time.monotonic()
        try:
            write_report([self.path], self.path / REPORT)
        except QarlError as error:
            logger.warning("%s", error)
        # The page costs more as the logs grow. A pause in proportion keeps the total linear in the run's length.
        now = time.monotonic()
        self._report_due = now + max(_REPORT_PAUSE, (now - started) / _REPORT_TIME_SHARE)

    def _close(self, failed: bool) -> None:
        self._trackers.close(failed)
        if not self._restored:
            return
        if any(self._logs.metrics()) or self._has_trained():
            self._write_report()
            return
        # Nothing was recorded, so remove what was made. The record goes last, since it marks the folder as ours.
        logs = ["metrics.jsonl", "rollouts", "evaluations", *KINDS, REPORT]
        for name in [*logs, "checkpoints", "data", CALIBRATION, CONFIG, RECORD]:
            files.remove(self.path / name)
