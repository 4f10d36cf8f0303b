"""Many episodes on one engine. Each keeps its pages between turns, and others decode while it waits for a tool."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import product

from qarl.data.prompts import PromptSettings
from qarl.episodes.chat import Chat
from qarl.episodes.episode import Episode, Rules, Turn, Waiting
from qarl.episodes.host import EpisodeFailed, Host, Process, ready
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import Problem, Rollout, pages_for
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.engine import Engine, Request
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings
from qarl.text import printable

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 3


class Episodes:
    """A model's episodes with a host's tools and environment. Making one checks the model's chat template."""

    def __init__(self, host: Host, folder: ModelFolder, prompts: PromptSettings, now: datetime | None = None) -> None:
        chat = Chat(folder, prompts, host.description.tool_schemas, now)
        self._rules = Rules(host, chat, folder.config.max_positions)
        self._folder = folder
        self._warned_of: set[str] = set()

    def stream(
        self,
        model: Transformer,
        settings: EngineSettings,
        problems: Sequence[Problem],
        prompts: list[list[int]],
        sampling: Sampling,
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Each problem's index and episodes, as soon as they are complete. `prompts` holds their plain token ids."""
        unstarted = deque(product(range(len(problems)), range(sampling.samples)))
        if not unstarted:
            return
        most_at_once = min(len(unstarted), settings.rollout_batch, self._rules.host.max_processes)
        # An observation can fill the context, and the scheduler wants pages to spare.
        max_pages = most_at_once * (pages_for(self._rules.max_positions) + 2)
        engine = Engine(model, self._folder, settings, max_pages, max_states=2 * most_at_once)
        if states := engine.scheduler.states:
            # With any more, they would take each other's states between turns. One slot is left for prompts.
            most_at_once = min(most_at_once, states.num_states - 1)
        player = _Player(engine, Detokenizer(self._folder), sampling)

        groups: defaultdict[int, dict[int, Rollout]] = defaultdict(dict)
        try:
            while unstarted or player.playing:
                while unstarted and len(player.playing) < most_at_once:
                    index, sample = unstarted.popleft()
                    seed = int(sampling.rng(index, sample).spawn(1)[0].integers(2**32))
                    episode = Episode(self._rules, problems[index], prompts[index], sampling.max_new_tokens, seed)
                    player.add(_Playing(episode.play(), index, sample))
                for playing, rollout in player.step():
                    self._warn_of_failure(rollout.failure)
                    group = groups[playing.prompt_index]
                    group[playing.sample_index] = rollout
                    if len(group) == sampling.samples:
                        del groups[playing.prompt_index]
                        yield playing.prompt_index, [group[index] for index in range(sampling.samples)]
        finally:
            for playing in player.playing:
                playing.moves.close()

    def _warn_of_failure(self, failure: str | None) -> None:
        if failure and failure not in self._warned_of and len(self._warned_of) < _MOST_WARNINGS:
            self._warned_of.add(failure)
            logger.warning(
                "an episode failed, and has no reward. episode/failures counts them.\n%s", printable(failure)
            )


@dataclass(eq=False)
class _Playing:
    moves: Waiting[Rollout]
    prompt_index: int
    sample_index: int
    request: Request | None = None
    """Its latest turn, which holds its pages."""


class _Player:
    """Gives each episode what it is waiting for: a turn from the engine, or the end of a call in its process."""

    def __init__(self, engine: Engine, detokenizer: Detokenizer, sampling: Sampling) -> None:
        self.playing: set[_Playing] = set()
        self._engine = engine
        self._detokenizer = detokenizer
        self._sampling = sampling
        self._in_engine: dict[Request, _Playing] = {}
        self._in_call: dict[Process, _Playing] = {}
        self._ended: list[tuple[_Playing, Rollout]] = []

    def add(self, playing: _Playing) -> None:
        self.playing.add(playing)
        self._advance(playing, None)

    def step(self) -> list[tuple[_Playing, Rollout]]:
        """Take up the calls that are over, run one forward, and return the episodes that ended."""
        for process in ready(self._in_call, block=not self._engine.has_unfinished):
            self._advance(self._in_call.pop(process), None)
        for request, turn in self._engine.step():
            self._advance(self._in_engine.pop(request), self._with_stop_string(turn))
        ended, self._ended = self._ended, []
        return ended

    def _advance(self, playing: _Playing, turn: Rollout | None, failure: EpisodeFailed | None = None) -> None:
        try:
            wanted = playing.moves.throw(failure) if failure else playing.moves.send(turn)
        except StopIteration as end:
            assert playing.request
            self._engine.release(playing.request)
            self.playing.remove(playing)
            self._ended.append((playing, end.value))
            return
        except EpisodeFailed as error:
            # The cache has no room for a turn even after a prompt of one token.
            raise QarlError(f"no episode can be played. {error}") from None
        if isinstance(wanted, Process):
            self._in_call[wanted] = playing
        else:
            self._submit(playing, wanted)

    def _submit(self, playing: _Playing, turn: Turn) -> None:
        request = Request(
            turn.history,
            self._sampling.model_copy(update={"max_new_tokens": turn.max_new_tokens}),
            prompt_index=playing.prompt_index,
            sample_index=playing.sample_index,
            hold=True,
            continues=playing.request,
        )
        try:
            self._engine.submit(request)
        except QarlError as error:
            self._advance(playing, None, EpisodeFailed(f"It outgrew the cache: {error}"))
            return
        playing.request = request
        self._in_engine[request] = playing

    def _with_stop_string(self, turn: Rollout) -> Rollout:
        """A stop string such as </search> is part of the action that an environment reads."""
        if not self._sampling.stop:
            return turn
        unstopped = self._sampling.model_copy(update={"stop": []})
        text = self._detokenizer.text(turn.token_ids, unstopped)
        return replace(turn, text=text, raw_text=self._detokenizer.raw_text(turn.token_ids, unstopped))
