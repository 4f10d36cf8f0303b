"""The training loop: sample with the quantized weights, grade, update the masters, quantize again."""

from collections.abc import Callable
from typing import Any

from qarl.errors import StepFailed
from qarl.run.folder import RunFolder
from qarl.run.logs import Row, strict
from qarl.run.progress import show_progress
from qarl.run.signals import deferred_stop
from qarl.training.advice import Adviser
from qarl.training.clock import Clock
from qarl.training.evaluator import Evaluator
from qarl.training.trainer import Trainer

Callback = Callable[[dict[str, Any]], bool | None]


def train_step(trainer: Trainer, step: int) -> tuple[Row, list[Row]]:
    """One turn of the loop. Gives its metrics and its responses."""
    clock, codes = Clock(), trainer.sampled.weights.codes()
    with clock.timing("step"):
        experience = trainer.collector.collect(step, clock)
        with clock.timing("update"):
            update = trainer.learner.update(experience.rollouts, experience.advantages, step)
            trainer.update_sampler(step)
            flipped = trainer.sampled.weights.flipped_since(codes)
        trainer.refuse_divergence(step)
    metrics = {"step": step, **experience.metrics, **update, "weights/flipped": flipped}
    return metrics | {"lr": trainer.settings.lr_at(step)} | clock.metrics, experience.rows


def run_loop(trainer: Trainer, evaluator: Evaluator, run: RunFolder, steps: int, callback: Callback | None) -> None:
    """Begin or resume, and go on until the last step, the callback's word or a signal."""
    state, adviser, ranks = run.restore(trainer.tensors()), Adviser(), trainer.ranks
    if state:
        trainer.resume(state["cursor"])
        evaluator.examples = state["examples"]
    trainer.sampler.load(run.step)

    def save(metrics: Row) -> None:
        progress.doing("saving")
        state = {"cursor": trainer.collector.cursor, "examples": evaluator.examples}
        run.save(run.step, trainer.tensors(), state, evaluator.score(metrics))

    def evaluate(step: int) -> Row:
        progress.doing("evaluating")
        return evaluator.evaluate(step)

    with deferred_stop() as stop, show_progress(steps, run.step) as progress:
        if evaluator.sets and not state:
            run.record(0, metrics := evaluate(0))
            progress.update(0, metrics)

        ended = run.step == steps
        while not (ended or stop.agreed(ranks)):
            step = run.step + 1
            progress.doing("training")
            try:
                metrics, responses = train_step(trainer, step)
            except StepFailed:
                if run.step:
                    save(run.history()[-1])
                raise
            if evaluator.is_due(step, steps):
                metrics |= evaluate(step)
            run.record(step, metrics, responses)
            progress.update(step, metrics)
            adviser.watch(metrics)
            if run.save_is_due(step, evaluator.score(metrics)):
                save(metrics)
            ended = ranks.any(bool(callback and callback(strict(metrics)))) or step == steps

        if run.step:
            last = run.history()[-1]
            # A step can turn out to be the last only after it was logged: by the callback, or on resuming.
            if ended and not evaluator.has_covered(last):
                run.amend(results := evaluate(run.step))
                progress.update(run.step, results)
                last |= results
            save(last)
        if ended:
            run.publish_model(trainer.save_model)
        stopped = stop.agreed(ranks)
    if stopped:
        stop.obey()
