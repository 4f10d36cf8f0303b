"""Evaluation during a run: when it is due, its metrics, and a few responses to show at the end."""

from statistics import fmean

from qarl.distributed.ranks import Ranks
from qarl.evaluate.grading import Encoded, evaluate
from qarl.rewards.rewarder import Rewarder
from qarl.run.logs import Row
from qarl.sample.sampling import Sampling
from qarl.training.clock import Clock
from qarl.training.samplers import BuiltinSampler
from qarl.training.settings import TrainSettings

_EXAMPLES = 32


class Evaluator:
    def __init__(
        self,
        engine: BuiltinSampler,
        rewarder: Rewarder,
        sets: dict[str, Encoded],
        settings: TrainSettings,
        ranks: Ranks,
    ) -> None:
        self.sets, self._ranks = sets, ranks
        self.examples: dict[str, list[Row]] = {}
        """The responses to the first few problems, "before" training and "after" it."""
        self._engine, self._rewarder, self._every = engine, rewarder, settings.eval_every
        self._sampling = Sampling.taken_from(
            settings, samples=settings.eval_samples, temperature=settings.eval_temperature
        )

    def is_due(self, step: int, steps: int) -> bool:
        return bool(self.sets) and (step == steps or (self._every > 0 and step % self._every == 0))

    def has_covered(self, metrics: Row) -> bool:
        return all(f"eval/{name}/accuracy" in metrics for name in self.sets)

    def score(self, metrics: Row) -> float | None:
        """What the best checkpoint is chosen by: the mean evaluation reward, which for a grader is its accuracy."""
        values = [value for name in self.sets if (value := metrics.get(f"eval/{name}/reward")) is not None]
        return fmean(values) if values else None

    def evaluate(self, step: int) -> Row:
        clock, samples = Clock(), self._sampling.samples
        metrics: Row = {}
        examples: list[Row] = []
        for name, problems in self.sets.items():
            with clock.timing("eval"):
                result = evaluate(self._engine.generate, self._rewarder, problems, self._sampling, self._ranks)
            metrics |= {f"eval/{name}/accuracy": result.summary.accuracy, f"eval/{name}/reward": result.reward}
            shown = problems[: _EXAMPLES - len(examples)]
            examples += [
                {"prompt": problem.prompt, "response": rollout.text, "correct": correct}
                for (problem, _), rollout, correct in zip(
                    shown, result.rollouts[::samples], result.correct[::samples], strict=False
                )
            ]
        self.examples["after" if step else "before"] = examples
        return metrics | clock.metrics
