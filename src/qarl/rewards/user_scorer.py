"""The scorer of a user's reward. It keeps a function that raises, crashes or hangs from taking the run with it."""

import functools
import logging
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from qarl.errors import QarlError
from qarl.records import Problem
from qarl.rewards.outcomes import Batch, Failure, Outcome, Response, Score
from qarl.rewards.scorers import PendingOutcome, Scorer
from qarl.rewards.settings import USER_TIMEOUT, RewardSettings
from qarl.rewards.user_rewards import Convention, Signature, UserReward, column_names, trl_completion
from qarl.rewards.workers import Workers, default_size
from qarl.user_code import UserFunction, function_name, function_text, pickled_by_value_if_needed

logger = logging.getLogger(__name__)

_TIMEOUTS_BEFORE_PROBE = 3
"""After this many in a row, a probe finds out whether the reward hangs on any response at all."""
_MIN_PATIENCE = 2.0
"""Once the run is asked to stop, a call gets this many seconds, or twice the longest that a good one has taken."""

_TEXT_USED_AS_MESSAGES = re.compile(r"string ind(ices|ex) |'str' object has no attribute '(get|items|keys)'")
_MESSAGES_USED_AS_TEXT = re.compile(r"'list' object has no attribute|expected string or bytes-like object")


class UserScorer(Scorer):
    builtin = False

    def __init__(self, reward: UserFunction, settings: RewardSettings, interrupted: Callable[[], bool]) -> None:
        self._name = function_name(reward)
        self._timeout = settings.reward_timeout or USER_TIMEOUT
        self._interrupted = interrupted
        self._sees_prompt = settings.reward_sees_prompt
        num_workers = settings.reward_workers or default_size()
        self._workers = _make_workers(reward, settings, num_workers)
        self.signature = self._load()
        self.wants_whole_batch = self.signature.convention is not Convention.VERL
        # One worker takes whole batches in order, so the function keeps its state and loads its model once.
        self._threads = ThreadPoolExecutor(1 if self.wants_whole_batch else num_workers, "qarl-reward")

        self._warned_of_retry = False
        self._patience = _MIN_PATIENCE
        self._last_scored: Response | None = None
        self._timeouts_in_a_row = 0
        self._given_up: Failure | None = None
        """While this is set, it is the outcome of every response, and the function is not called."""

    def check(self, problems: Sequence[Problem]) -> None:
        if not problems or not self.signature.required_columns:
            return
        columns = column_names(problems)
        for name in self.signature.required_columns:
            if name in columns or name == "environments":
                continue
            setting = "--answer-column" if name in ("answer", "solution") else "--reward-kwargs"
            raise QarlError(
                f"the reward {self._name} takes `{name}`, but the data has no such column "
                f"(it has: {', '.join(columns) or 'none'}). Rename the argument or the column, or give {setting}."
            )

    def submit(self, batch: Batch) -> list[PendingOutcome]:
        if not self.wants_whole_batch:
            return [self._threads.submit(self._score_alone, batch, response) for response in batch.responses]
        whole = self._threads.submit(self._score_together, batch)

        def pick(index: int) -> Outcome:
            return whole.result()[index]

        return [self._threads.submit(pick, index) for index in range(len(batch.responses))]

    def try_again(self) -> None:
        """Call the function again after having given up on it. What it waited for may be back."""
        self._given_up = None
        self._timeouts_in_a_row = 0

    @property
    def advice_if_constant(self) -> str:
        """What to try when this reward gives one value to everything."""
        advice = "`qarl data DATA --reward REWARD` shows what it pays for."
        if self.signature.convention is Convention.TRL or self._sees_prompt:
            return advice
        return f"Older verl put the prompt in solution_str: if it expects that, give --reward-sees-prompt. {advice}"

    def _load(self) -> Signature:
        signature = self._workers.call(seconds=60)
        if isinstance(signature, Failure):
            self._workers.close()
            raise QarlError(f"the reward {self._name} could not be loaded. {signature.reason}")
        return signature

    def _score_together(self, batch: Batch) -> Sequence[Outcome]:
        """Score the batch in one call. If that fails, score each response alone, so that only the faulty are lost."""
        if not batch.responses:
            return []
        result = self._call(batch)
        if not isinstance(result, Failure):
            return result
        if len(batch.responses) == 1:
            return [result]
        if not (self._warned_of_retry or batch.is_trial or result.abandoned):
            self._warned_of_retry = True
            last_line = result.reason.strip().rpartition("\n")[2]
            logger.warning(
                "the reward %s failed on a batch, so it is called on each response alone. %s", self._name, last_line
            )
        return [self._score_alone(batch, response) for response in batch.responses]

    def _score_alone(self, batch: Batch, response: Response) -> Outcome:
        result = self._call(replace(batch, responses=[response]))
        if not isinstance(result, Failure):
            return result[0]
        if self._timeouts_in_a_row >= _TIMEOUTS_BEFORE_PROBE and not self._given_up:
            self._give_up_if_it_always_hangs(batch)
        return result

    def _give_up_if_it_always_hangs(self, batch: Batch) -> None:
        """Probe with a response that it has scored before, or else with an empty one."""
        empty = replace(batch.responses[-1], text="", raw_text="", token_ids=[])
        result = self._call(replace(batch, responses=[self._last_scored or empty]))
        if isinstance(result, Failure) and result.timed_out:
            self._given_up = result

    def _call(self, batch: Batch) -> list[Score] | Failure:
        if self._given_up:
            return self._given_up
        started = time.monotonic()
        result = self._workers.call(batch, seconds=self._timeout, abandon=self._should_abandon)
        if not isinstance(result, Failure):
            self._timeouts_in_a_row = 0
            self._patience = max(self._patience, 2 * (time.monotonic() - started))
            if batch.responses[-1].raw_text:
                self._last_scored = batch.responses[-1]
            return result
        self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if result.timed_out else 0
        if result.abandoned or (result.timed_out and self._interrupted()):
            self._given_up = replace(result, abandoned=True)
            return self._given_up
        return replace(result, reason=result.reason + self._advice(batch, result))

    def _should_abandon(self, seconds_waited: float) -> bool:
        seems_to_hang = self._timeouts_in_a_row > 0 or seconds_waited > self._patience
        return seems_to_hang and self._interrupted()

    def _advice(self, batch: Batch, failure: Failure) -> str:
        """A line to follow the traceback of a TRL reward that expects the other form of completion."""
        if self.signature.convention is not Convention.TRL:
            return ""
        is_text = isinstance(trl_completion(batch.responses[0]), str)
        if is_text and _TEXT_USED_AS_MESSAGES.search(failure.reason):
            return (
                "Completions are text here, because the prompts are text, as in TRL. Use each completion as it is, "
                'or get messages by writing each prompt in the data as [{"role": "user", "content": "..."}].'
            )
        if not is_text and _MESSAGES_USED_AS_TEXT.search(failure.reason):
            return 'Completions are messages here, because the prompts are. The text is completion[0]["content"].'
        return ""


def _make_workers(reward: UserFunction, settings: RewardSettings, num_workers: int) -> Workers:
    if isinstance(reward, str):
        reward = function_text(reward)  # A worker may start after the current folder has changed.
    load = functools.partial(UserReward, reward, settings.reward_kwargs, settings.reward_sees_prompt)
    try:
        with pickled_by_value_if_needed([reward]):
            return Workers(load, num_workers)
    except Exception as error:
        raise QarlError(
            f"the reward {function_name(reward)} cannot be sent to a worker process ({error}). "
            "Create such objects inside the function, or put it in a file and give FILE.py:FUNCTION."
        ) from None
