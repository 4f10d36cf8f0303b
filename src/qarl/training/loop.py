"""The training loop: sample with the quantized weights, grade, update the masters, quantize again."""

from collections.abc import Callable
from typing import Any

from qarl.learn.advantages import Advantage
from qarl.learn.learner import Learner
from qarl.training.dataset import Dataset
from qarl.training.experience import Collector
from qarl.training.run import TrainingRun
from qarl.training.samplers import Sampler


def run_loop(
    run: TrainingRun,
    dataset: Dataset,
    sampler: Sampler,
    collector: Collector,
    learner: Learner,
    advantage: Advantage,
    objective: str | Callable[..., Any],
    schedule: Callable[[int], float],
) -> None:
    for step in run.remaining_steps():
        experience = collector.begin(step, run.clock)
        while experience.needs_more():  # Once, unless dynamic sampling replaces groups.
            problems = dataset.next_batch(step)
            rollouts = sampler.stream(problems.prompts, problems.sampling, problems.own_problems)
            experience.grade(problems, rollouts)

        advantages = advantage(experience.rewards)

        updates = []
        with run.clock.timing("update"):
            for part, part_advantages in experience.split(advantages):
                metrics = learner.forward_backward(part, part_advantages, objective)
                metrics |= learner.optim_step(schedule(step))
                updates.append(metrics)
            sampler.load(learner.state.version)

        run.record(step, experience, advantages, updates)
