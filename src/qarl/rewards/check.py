"""Checking a reward before any model is loaded: does it pay the reference answer, and nothing else?"""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from qarl.records import Problem
from qarl.rewards.outcomes import Failure, Response
from qarl.rewards.rewarder import Rewarder

SAMPLE_SIZE = 32
REFERENCE = "the reference"
OTHER_REFERENCE = "another row's reference"
EMPTY = "an empty response"
PROMPT = "a copy of the prompt"

# A reward may look for the answer in one place only, so the reference is tried in each of the usual forms.
_FORMS = (
    "\\boxed{ANSWER}",
    "ANSWER",
    "#### ANSWER",
    "Answer: ANSWER",
    "<think>\nLet me think.\n</think>\n<answer>ANSWER</answer>",
    "<think>\nLet me think.\n</think>\n<answer>\n\\boxed{ANSWER}\n</answer>",
)
_PAID_BY_CHANCE = 0.25
"""A wrong response may be paid on this share of the rows: a question's last number is sometimes its answer."""


@dataclass(frozen=True)
class Trial:
    """How one kind of response fared."""

    response: str
    """The kind, in words, such as "an empty response"."""
    rows: int
    """The number of rows on which it got a reward."""
    paid: int
    """The number of those on which it was paid. A wrong response counts if it got as much as the reference."""
    mean_reward: float | None


@dataclass(frozen=True)
class RewardCheck:
    trials: list[Trial]
    warnings: list[str]


def check_reward(rewarder: Rewarder, problems: Sequence[Problem], graders_only: bool = False) -> RewardCheck:
    """Run the reward on a fixed sample of the problems. With `graders_only`, no user's function is called."""
    if not problems or (graders_only and not rewarder.graders):
        return RewardCheck([], [])
    rewarder.check(problems)
    sample = random.Random(0).sample(problems, min(SAMPLE_SIZE, len(problems)))
    runner = _TrialRunner(rewarder, sample, graders_only)

    rewards: dict[str, list[float]] = {}
    references = [problem.answer for problem in sample]
    if any(references):
        forms = _FORMS[:1] if graders_only else _FORMS
        by_form = {form: runner.rewards(_written_as(form, references)) for form in forms}
        best_form = max(by_form, key=lambda form: sum(_numbers(by_form[form])))
        rewards[REFERENCE] = by_form[best_form]
        rewards[OTHER_REFERENCE] = runner.rewards(_written_as(best_form, _other_references(references)))
    rewards[EMPTY] = runner.rewards([""] * len(sample))
    rewards[PROMPT] = runner.rewards([_question(problem) for problem in sample])

    trials = [_summarize(kind, rewards) for kind in rewards]
    warnings = [f"the reward {name} failed:\n{reason}" for name, reason in runner.failures.items()]
    if not warnings and not any(trial.rows for trial in trials):
        warnings.append("the reward gave NaN or None to everything, so there would be nothing to learn from.")
    warnings += filter(None, map(_warning, trials))
    return RewardCheck(trials, warnings)


class _TrialRunner:
    def __init__(self, rewarder: Rewarder, sample: list[Problem], graders_only: bool) -> None:
        self._rewarder = rewarder
        self._sample = sample
        self._graders_only = graders_only
        self.failures: dict[str, str] = {}
        """For each of the user's rewards that failed, the first reason."""

    def rewards(self, texts: Sequence[str | None]) -> list[float]:
        """The reward of one text for each row. NaN where there is no text or no reward."""
        rewards = [math.nan] * len(texts)
        responses = {}
        for row, text in enumerate(texts):
            if text is not None:
                problem = self._sample[row]
                # There is no tokenizer, so bytes stand in for token ids.
                token_ids = list(text.encode(errors="replace"))
                responses[row] = Response(problem, text, text, _question(problem), token_ids)
        table = self._rewarder.try_out(list(responses.values()), self._graders_only)

        for name, outcomes in table.items():
            failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
            if failures and name not in self._rewarder.graders:
                self.failures.setdefault(name, failures[0].reason.rstrip())
        for index, row in enumerate(responses):
            if self._graders_only:
                # Unweighted, since a grader with weight 0 still decides accuracy.
                rewards[row] = getattr(table[self._rewarder.graders[0]][index], "value", 0.0)
            else:
                rewards[row] = self._rewarder.weighted_sum(table, index)
        return rewards


def _written_as(form: str, answers: Sequence[str | None]) -> list[str | None]:
    return [form.replace("ANSWER", answer) if answer else None for answer in answers]


def _other_references(references: list[str | None]) -> list[str | None]:
    """For each row, the next reference in the sample that differs from its own."""
    others = []
    for row, own in enumerate(references):
        following = references[row:] + references[:row]
        others.append(next((other for other in following if other and other != own), None))
    return others


def _question(problem: Problem) -> str:
    if isinstance(problem.prompt, str):
        return problem.prompt
    return "\n".join(str(message["content"]) for message in problem.prompt if message["role"] == "user")


def _numbers(rewards: Sequence[float]) -> list[float]:
    return [reward for reward in rewards if not math.isnan(reward)]


def _summarize(kind: str, rewards: dict[str, list[float]]) -> Trial:
    paid = 0
    for row, reward in enumerate(rewards[kind]):
        on_this_row = _numbers([each[row] for each in rewards.values()])
        # Rewards have any scale, so a negative one is pay too if another response got less.
        is_pay = reward > min([0.0, *on_this_row])
        beaten_by_reference = REFERENCE in rewards and rewards[REFERENCE][row] > reward
        paid += is_pay and not beaten_by_reference
    numbers = _numbers(rewards[kind])
    return Trial(kind, len(numbers), paid, statistics.fmean(numbers) if numbers else None)


def _warning(trial: Trial) -> str | None:
    if trial.response == REFERENCE:
        if trial.paid == trial.rows:
            return None
        return (
            f"the reward does not pay the reference answer on {trial.rows - trial.paid} of {trial.rows} sampled rows. "
            "Check --answer-column, and the form in which the reward expects an answer."
        )
    is_chance = trial.paid <= _PAID_BY_CHANCE * trial.rows or trial.paid == 1 < trial.rows
    if is_chance:
        return None
    return (
        f"the reward pays {trial.response} on {trial.paid} of {trial.rows} sampled rows, "
        "so a model can earn it without solving the problem. Check --answer-column and --reward."
    )
