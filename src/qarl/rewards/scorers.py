"""A scorer applies one reward to many responses, in the background. These are the built-in graders' scorers."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from qarl.errors import QarlError
from qarl.records import Problem
from qarl.rewards import thinking
from qarl.rewards.choices import grade_choice, reference_letters
from qarl.rewards.formulas import Comparison, load_comparer
from qarl.rewards.graders import grade_math
from qarl.rewards.outcomes import Batch, Failure, Outcome, Response, Score
from qarl.rewards.workers import Workers

PendingOutcome = Outcome | Future[Outcome]


class Scorer:
    builtin = True
    wants_whole_batch = False

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that this reward cannot be applied to."""
        if any(problem.answer is None for problem in problems):
            raise QarlError("the built-in graders need a reference answer. Name its column with --answer-column.")

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        """Start scoring, and return at once with an item for each response."""
        raise NotImplementedError

    def close(self) -> None:
        """End its workers, if it has any."""


class ChoiceScorer(Scorer):
    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        for problem in problems:
            if not reference_letters(problem.answer or ""):
                raise QarlError(
                    f"the choice grader needs answers that are letters from A to J, and one is {problem.answer!r:.60}. "
                    "Name a column of letters with --answer-column, or use another --reward."
                )

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        outcomes: list[PendingOutcome] = []
        for response in batch.responses:
            verdict = grade_choice(_text_to_grade(response), response.problem.answer or "")
            outcomes.append(_as_score(verdict))
        return outcomes


class MathScorer(Scorer):
    """Compares numbers and words at once, and formulas in worker processes."""

    def __init__(self, num_workers: int, timeout: float) -> None:
        self._timeout = timeout
        self._workers = Workers(load_comparer, num_workers)
        self._threads = ThreadPoolExecutor(num_workers, "qarl-reward")
        # A worker takes seconds to import sympy, so start one while the model loads.
        self._threads.submit(self._compare, Comparison("1", "1"))

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        outcomes: list[PendingOutcome] = []
        started: dict[Comparison, Future[Outcome]] = {}
        for response in batch.responses:
            verdict = grade_math(_text_to_grade(response), response.problem.answer or "")
            if not isinstance(verdict, Comparison):
                outcomes.append(_as_score(verdict))
                continue
            if verdict not in started:
                started[verdict] = self._threads.submit(self._compare, verdict)
            outcomes.append(started[verdict])
        return outcomes

    def close(self) -> None:
        close_pool(self._threads, self._workers)

    def _compare(self, comparison: Comparison) -> Outcome:
        verdict = self._workers.call(comparison, seconds=self._timeout)
        return verdict if isinstance(verdict, Failure) else _as_score(verdict)


def close_pool(threads: ThreadPoolExecutor, workers: Workers) -> None:
    """Drop the calls that have not started, and end those that have by ending their workers."""
    threads.shutdown(wait=False, cancel_futures=True)
    workers.close()
    threads.shutdown()


def _text_to_grade(response: Response) -> str:
    # Special tokens are kept only for the sake of tags. Otherwise <extra_id_7> could be read as the answer 7.
    text = response.raw_text if thinking.has_tags(response.raw_text) else response.text
    if thinking.is_opened_by(response.problem.prompt, response.prompt_text):
        return "<think>" + text
    return text


def _as_score(verdict: bool | None) -> Score:
    return Score(float(verdict is True), no_answer=verdict is None)
