"""A scorer applies one reward to many responses, in the background. Those that need no user's function are here."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from qarl.errors import QarlError
from qarl.records import Problem
from qarl.rewards import thinking
from qarl.rewards.choices import grade_choice, reference_letters
from qarl.rewards.formulas import GRADE_SECONDS, Comparison, load_comparer
from qarl.rewards.graders import grade_math
from qarl.rewards.outcomes import Batch, Failure, Outcome, Response, Score
from qarl.rewards.settings import RewardSettings
from qarl.rewards.workers import Workers, default_size

PendingOutcome = Outcome | Future[Outcome]


class Scorer:
    """Makes its calls in worker processes, with a thread to wait for each."""

    builtin = True
    wants_whole_batch = False
    _workers: Workers
    _threads: ThreadPoolExecutor

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that this reward cannot be applied to."""
        raise NotImplementedError

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        """Start scoring, and return at once with an item for each response."""
        raise NotImplementedError

    def close(self) -> None:
        """Drop the calls that have not started, and end those that have by ending their workers."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._threads.shutdown()


class GraderScorer(Scorer):
    """`math` or `choice`. Numbers, words and letters are compared at once, and formulas in workers."""

    def __init__(self, name: str, settings: RewardSettings) -> None:
        num_workers = settings.reward_workers or default_size()
        self._grade = grade_math if name == "math" else grade_choice
        self._timeout = settings.reward_timeout or GRADE_SECONDS
        self._workers = Workers(load_comparer, num_workers)
        self._threads = ThreadPoolExecutor(num_workers, "qarl-reward")
        if name == "math":
            # A worker takes seconds to import sympy, so start one while the model loads.
            self._threads.submit(self._compare, Comparison("1", "1"))

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if problem.answer is None:
                raise QarlError("the built-in graders need a reference answer. Name its column with --answer-column.")
            if self._grade is grade_choice and not reference_letters(problem.answer):
                raise QarlError(
                    f"the choice grader needs answers that are letters from A to J, and one is {problem.answer!r:.60}. "
                    "Name a column of letters with --answer-column, or use another --reward."
                )

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        outcomes: list[PendingOutcome] = []
        started: dict[Comparison, Future[Outcome]] = {}
        for response in batch.responses:
            verdict = self._grade(_text_to_grade(response), response.problem.answer or "")
            if not isinstance(verdict, Comparison):
                outcomes.append(_as_score(verdict))
                continue
            if verdict not in started:
                started[verdict] = self._threads.submit(self._compare, verdict)
            outcomes.append(started[verdict])
        return outcomes

    def _compare(self, comparison: Comparison) -> Outcome:
        verdict = self._workers.call(comparison, seconds=self._timeout)
        return verdict if isinstance(verdict, Failure) else _as_score(verdict)


class EnvironmentScorer(Scorer):
    """The reward that each episode's environment has given already."""

    builtin = False

    def check(self, problems: Sequence[Problem]) -> None:
        """It needs nothing of them."""

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        rewards = [response.environment_reward for response in batch.responses]
        return [Score(math.nan if reward is None else reward) for reward in rewards]

    def close(self) -> None:
        """It has no workers."""


def _text_to_grade(response: Response) -> str:
    # Special tokens are kept only for the sake of tags. Otherwise <extra_id_7> could be read as the answer 7.
    text = response.raw_text if thinking.has_tags(response.raw_text) else response.text
    if thinking.is_opened_by(response.problem.prompt, response.prompt_text):
        return "<think>" + text
    return text


def _as_score(verdict: bool | None) -> Score:
    return Score(float(verdict is True), no_answer=verdict is None)
