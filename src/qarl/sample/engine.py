"""The built-in engine: requests go in, and each step gives back the rollouts that it finished.

It runs the learner's own model and kernels. A request gives the same bits whatever else is in flight.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch

from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import PAGE_SIZE, Rollout, TopLogprobs, pages_for
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.runner import Draw, ModelRunner, Token
from qarl.sample.sampling import Sampling
from qarl.sample.scheduler import Batch, Scheduler
from qarl.sample.settings import EngineSettings
from qarl.sample.spans import Response


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for one rollout. A group is several requests with one prompt, each with a `sample_index` of its own."""

    prompt_ids: list[int]
    sampling: Sampling
    _: KW_ONLY
    prompt_index: int = 0
    sample_index: int = 0
    """With `prompt_index`, and the seed and step of `sampling`, this is the key of its random numbers."""
    hold: bool = False
    """Keep its pages when it finishes, until it is continued or released, or other requests need them."""
    continues: "Request | None" = None
    """A held request whose pages this one takes over. `prompt_ids` must start with that one's prompt and response.

    Random numbers are counted from the end of the first request's prompt, so turns with one key never share any.
    """
    on_token: Callable[[Token], None] | None = None
    """Called with each of its tokens as it is sampled."""


@dataclass
class _Progress:
    """A request in flight, and what it has sampled so far."""

    request: Request
    rng: np.random.Generator
    prompt_text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    total_entropy: float = 0.0
    tops: list[TopLogprobs] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_new_tokens - len(self.token_ids)


@dataclass
class _Steps:
    """One or more forwards that were scheduled together. A request that ends among them rides along, unread."""

    rows: list[tuple[Response, _Progress]]
    tokens: Iterator[list[Token]]
    """For each step, a token for each row."""
    num_left: int


class Engine:
    def __init__(
        self,
        model: Transformer,
        folder: ModelFolder | None,
        settings: EngineSettings,
        max_pages: int | None = None,
        max_states: int | None = None,
    ) -> None:
        """It serves one version of the weights.

        Its cache is as large as the settings allow, with at most `max_pages` and, for a recurrent model, `max_states`.
        """
        self.model = model
        self._detokenizer = Detokenizer(folder)
        self._runner = runner = ModelRunner(model, settings, max_pages, max_states)
        self.scheduler = Scheduler(runner.num_pages, settings.rollout_batch, settings.prefill_tokens, runner.num_states)
        self._responses: dict[Request, Response] = {}
        """Of every request that is in flight or held."""
        self._in_flight: dict[Response, _Progress] = {}
        self._steps = _Steps([], iter([]), num_left=0)

    @property
    def has_unfinished(self) -> bool:
        return bool(self._in_flight)

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its response may have together: the model's limit, or the cache's."""
        # A response starts a new page, which can cost one.
        return min(self.model.config.max_positions, max(0, self._runner.num_pages - 1) * PAGE_SIZE)

    def submit(self, request: Request) -> None:
        """Add a request, before or between steps. One that is refused changes nothing."""
        if request in self._responses:
            raise QarlError("this request has been submitted already. Make a new one for another rollout.")
        prompt_ids, sampling = request.prompt_ids, request.sampling
        self.model.config.check_tokens(prompt_ids, sampling.max_new_tokens)
        if request.continues is None:
            self._runner.make_room(pages_for(len(prompt_ids)) + pages_for(sampling.max_new_tokens))
            response = self.scheduler.add(prompt_ids)
        else:
            response = self._take_over(request.continues, request)

        rng = sampling.rng(request.prompt_index, request.sample_index)
        rng.random(len(response.tokens) - response.num_borrowed)  # Skip the numbers of earlier turns.
        self._responses[request] = response
        self._in_flight[response] = _Progress(request, rng, self._detokenizer.prompt_text(prompt_ids))

    def step(self) -> list[tuple[Request, Rollout]]:
        """Take the tokens of one forward, if any request is in flight, and return the requests that it finished."""
        if not self._in_flight:
            return []
        if self._steps.num_left == 0 or not any(self._is_in_flight(*row) for row in self._steps.rows):
            self._steps = self._schedule()
        self._steps.num_left -= 1

        finished = []
        for (response, progress), token in zip(self._steps.rows, next(self._steps.tokens), strict=True):
            if self._is_in_flight(response, progress) and (rollout := self._append(response, token)):
                finished.append((self._finish(response), rollout))
        return finished

    def release(self, request: Request) -> None:
        """Cancel a request in flight, or let go of a held one, and free its pages. Any other is left alone."""
        response = self._responses.pop(request, None)
        if response is not None:
            self._in_flight.pop(response, None)
            self.scheduler.remove(response)

    def _is_in_flight(self, response: Response, progress: _Progress) -> bool:
        """False also when the request has ended, and another continues its response."""
        return self._in_flight.get(response) is progress

    def _schedule(self) -> _Steps:
        batch = self.scheduler.schedule()
        rows = [(response, self._in_flight[response]) for response in batch.rows]
        if self._runner.replays and batch.is_decode:
            distributions = {progress.request.sampling.distribution for _, progress in rows}
            if len(distributions) == 1:
                return self._replayed_steps(batch, rows)

        # Sorting lets the runner draw for all responses with one distribution at once.
        rows.sort(key=lambda row: row[1].request.sampling.distribution)
        draws = []
        for response, progress in rows:
            draws.append(Draw(batch.rows[response], progress.rng.random(), progress.request.sampling))
        tokens = self._runner.run(batch.segments, draws)
        return _Steps(rows, iter([tokens]), num_left=1)

    def _replayed_steps(self, batch: Batch, rows: list[tuple[Response, _Progress]]) -> _Steps:
        """As many decode steps as every request has tokens and pages for."""
        progresses = [progress for _, progress in rows]
        most_steps = min(self._runner.most_steps, *(progress.tokens_left for progress in progresses))
        if self.model.config.is_recurrent and any(progress.request.hold for progress in progresses):
            most_steps = 1  # Riding along would move its state past its end, and the next turn goes on from there.
        num_steps = self.scheduler.reserve_steps(batch, most_steps)
        uniforms = np.stack([progress.rng.random(num_steps) for progress in progresses])
        tokens = self._runner.replay(batch.segments, uniforms, progresses[0].request.sampling)
        return _Steps(rows, tokens, num_steps)

    def _take_over(self, earlier: Request, request: Request) -> Response:
        """Extend a held request's response with the new tokens of `request`, and queue it again."""
        response = self._responses.get(earlier)
        if response is None or response in self._in_flight:
            raise QarlError("only a held request can be continued, and only once. Set `hold`, and let it finish.")
        history = response.prompt.tokens + response.tokens
        if request.prompt_ids[: len(history)] != history:
            raise QarlError("a request that continues another must start with that one's prompt and response.")
        prompt_length = len(response.prompt.tokens)
        longest_response = len(request.prompt_ids) - prompt_length + request.sampling.max_new_tokens
        self._runner.make_room(pages_for(prompt_length) + pages_for(longest_response))

        del self._responses[earlier]
        response.tokens += request.prompt_ids[len(history) :]
        self.scheduler.resume(response)
        return response

    def _append(self, response: Response, token: Token) -> Rollout | None:
        """Add a sampled token. If it is the request's last, the result is the rollout."""
        progress = self._in_flight[response]
        response.num_cached = len(response.tokens)  # The scheduler has counted only the first of several steps.
        response.tokens.append(token.id)
        progress.token_ids.append(token.id)
        progress.logprobs.append(token.logprob)
        progress.total_entropy += token.entropy
        if token.top:
            progress.tops.append(token.top)
        if progress.request.on_token:
            progress.request.on_token(token)

        token_ids, sampling = progress.token_ids, progress.request.sampling
        has_ended = self._detokenizer.has_ended(token_ids, sampling)
        if not has_ended and len(token_ids) < sampling.max_new_tokens:
            return None
        return Rollout(
            prompt_ids=progress.request.prompt_ids,
            token_ids=token_ids,
            logprobs=torch.tensor(progress.logprobs, dtype=torch.float32),
            text=self._detokenizer.text(token_ids, sampling),
            finished=has_ended,
            version=self.model.weights.version,
            entropy=progress.total_entropy / len(token_ids),
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
            raw_text=self._detokenizer.raw_text(token_ids, sampling),
            prompt_text=progress.prompt_text,
            top=TopLogprobs(*map(torch.stack, zip(*progress.tops, strict=True))) if progress.tops else None,
        )

    def _finish(self, response: Response) -> Request:
        request = self._in_flight.pop(response).request
        if request.hold:
            self.scheduler.pause(response)
        else:
            self.release(request)
        return request
