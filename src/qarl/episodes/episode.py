"""One episode, from its prompt to its rollout.

`Episode.play` is a generator, so that one thread can play hundreds. It yields what it is waiting for: a `Turn`, and is
sent the sampled rollout, or its `Process`, and is resumed when the call there is over.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

import torch

from qarl.data.prompts import as_messages
from qarl.episodes.chat import Chat
from qarl.episodes.environment import Observation
from qarl.episodes.host import EpisodeFailed, Host, Process
from qarl.episodes.tool_calls import MalformedCall
from qarl.errors import QarlError
from qarl.records import EpisodeLog, Message, Problem, Rollout, TopLogprobs


@dataclass(frozen=True)
class Turn:
    """Asks for the assistant's next turn."""

    history: list[int]
    max_new_tokens: int


T = TypeVar("T")
Waiting = Generator[Turn | Process, Any, T]


@dataclass(frozen=True)
class Rules:
    """What all the episodes of a model share."""

    host: Host
    chat: Chat
    max_positions: int


class Episode:
    def __init__(self, rules: Rules, problem: Problem, plain_ids: list[int], max_new_tokens: int, seed: int) -> None:
        """`plain_ids` is the problem's prompt, without tools or the environment's text."""
        self._rules = rules
        self._host = rules.host
        self._chat = rules.chat
        self._problem = problem
        self._max_new_tokens = max_new_tokens
        self._seed = seed
        self._process: Process | None = None

        self._prompt_ids = plain_ids
        self._messages = list(as_messages(problem.prompt, rules.chat.settings))
        self._turns: list[Rollout] = []
        self._log = EpisodeLog(prompt_messages=len(self._messages))
        self._reward: float | None = None
        self._is_cut_short = False

    def play(self) -> Waiting[Rollout]:
        try:
            yield from self._try(self._begin(), self._converse(), self._finish())
            # Also after a failure, an environment may have a container or a folder to remove.
            if self._process and not self._process.connection.closed:
                yield from self._try(self._call("close"))
        finally:
            if self._process:
                self._process.close()
        if not self._turns:
            turn = yield from self._sample_in_vain()
            self._messages.append({"role": "assistant", "content": turn.text})
        return self._rollout()

    def _try(self, *stages: Waiting[Any]) -> Waiting[None]:
        """Go through the stages until one fails. The episode's first failure is the one that is kept."""
        try:
            for stage in stages:
                yield from stage
        except EpisodeFailed as failure:
            self._reward = None
            self._log.failure = self._log.failure or str(failure).encode(errors="replace").decode().rstrip()

    def _begin(self) -> Waiting[None]:
        """Reset the environment, and make the prompt."""
        prompt = self._problem.prompt
        messages = from_data = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._host.settings.environment is not None:
            messages = yield from self._call("reset", self._problem, from_data)
        try:
            prompt_ids = self._chat.encode_prompt(messages, is_from_data=messages == from_data)
        except QarlError as error:
            raise EpisodeFailed(f"Its prompt cannot be used: {error}") from None
        longest = min(self._chat.settings.max_prompt_tokens, self._rules.max_positions - 1)
        if len(prompt_ids) > longest:
            raise EpisodeFailed(
                f"With the tools and the environment's text, its prompt has {len(prompt_ids)} tokens. "
                f"--max-prompt-tokens and the model's context allow {longest}."
            )
        self._prompt_ids = prompt_ids
        self._messages = list(as_messages(messages, self._chat.settings))
        self._log.prompt_messages = len(self._messages)

    def _converse(self) -> Waiting[None]:
        history = self._prompt_ids
        while True:
            turn = yield from self._sample(history)
            is_last = len(self._turns) == self._host.settings.turn_limit
            observations = yield from self._respond(turn, is_last)
            if observations is None or is_last:
                return
            try:
                between = self._chat.encode_observations(observations, turn.token_ids[-1])
            except QarlError as error:
                raise EpisodeFailed(f"Its observation cannot be used: {error}") from None
            history = history + turn.token_ids + between
            if len(history) >= self._rules.max_positions:
                self._is_cut_short = True
                return
            self._messages += observations

    def _sample(self, history: list[int]) -> Waiting[Rollout]:
        room = self._rules.max_positions - len(history)
        turn = yield Turn(history, min(self._max_new_tokens, room))
        self._turns.append(turn)
        self._log.turn_lengths.append(len(turn.token_ids))
        return turn

    def _sample_in_vain(self) -> Waiting[Rollout]:
        """A turn for an episode that failed before its first. No mean is then over a rollout without tokens."""
        try:
            return (yield from self._sample(self._prompt_ids))
        except EpisodeFailed:
            # The cache cannot hold the prompt.
            return (yield from self._sample(self._prompt_ids[-1:]))

    def _respond(self, turn: Rollout, is_last: bool) -> Waiting[list[Message] | None]:
        """Note the assistant's message, and give what it is told in reply. None ends the episode."""
        try:
            message = self._chat.parse(turn.raw_text)
        except MalformedCall as error:
            self._messages.append({"role": "assistant", "content": turn.raw_text})
            self._log.calls += 1
            self._log.failed_calls += 1
            self._is_cut_short = is_last
            return [{"role": "tool", "name": "unknown", "content": str({"error": str(error)})}]
        self._messages.append(message)

        if calls := message.get("tool_calls"):
            # As in TRL, a tool is not called if the model could not read its result.
            if is_last:
                self._is_cut_short = True
                return None
            results = []
            for call in calls:
                result = yield from self._observe("call_tool", call["function"]["name"], call["function"]["arguments"])
                results += result.messages
            return results
        if self._host.description.has_step:
            step = yield from self._observe("step", turn.text)
            return None if step.done else step.messages
        return None

    def _observe(self, method: str, *arguments: Any) -> Waiting[Observation]:
        """Call a tool or `step`, and count the call."""
        self._log.calls += 1
        try:
            observation = yield from self._call(method, *arguments)
        except EpisodeFailed:
            self._log.failed_calls += 1
            raise
        self._log.failed_calls += observation.failed
        self._log.cut_observations += observation.was_cut
        return observation

    def _finish(self) -> Waiting[None]:
        if self._host.settings.environment is None:
            return
        reward, self._log.snapshot = yield from self._call("finish", self._host.takes_snapshots)
        self._reward = None if reward is None or math.isnan(reward) else reward

    def _call(self, method: str, *arguments: Any) -> Waiting[Any]:
        """Call a method of the episode's `Environment`. An episode that calls nothing needs no process."""
        self._process = self._process or Process(self._host, self._seed)
        self._process.send(method, *arguments)
        yield self._process
        return self._process.receive()

    def _rollout(self) -> Rollout:
        """The turns as one sequence. The tokens between them are masked out, with log-prob 0."""
        first, last = self._turns[0], self._turns[-1]
        prompt_length = len(first.prompt_ids)
        token_ids = last.prompt_ids[prompt_length:] + last.token_ids
        mask = torch.zeros(len(token_ids), dtype=torch.bool)
        logprobs = torch.zeros(len(token_ids), dtype=torch.float32)
        top = last.top and TopLogprobs(*(part.new_zeros(len(token_ids), part.shape[1]) for part in last.top))
        for turn in self._turns:
            start = len(turn.prompt_ids) - prompt_length
            sampled = slice(start, start + len(turn.token_ids))
            mask[sampled] = True
            logprobs[sampled] = turn.logprobs
            if top and turn.top:
                top.token_ids[sampled], top.logprobs[sampled] = turn.top
        return replace(
            last,
            prompt_ids=first.prompt_ids,
            prompt_text=first.prompt_text,
            token_ids=token_ids,
            mask=mask.tolist(),
            logprobs=logprobs,
            top=top,
            finished=last.finished and not self._is_cut_short,
            entropy=fmean([turn.entropy for turn in self._turns], self._log.turn_lengths),
            max_new_tokens=self._max_new_tokens * self._host.settings.turn_limit,
            messages=self._messages,
            reward=self._reward,
            episode=self._log,
        )
