"""The built-in engine: requests go in, and each step gives back the rollouts that it finished.

It runs the learner's own model and kernels. A request gives the same bits whatever else is in flight.
"""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch

from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import Rollout, pages_for
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.runner import Draw, ModelRunner, Token
from qarl.sample.sampling import Sampling
from qarl.sample.scheduler import Response, Scheduler
from qarl.sample.settings import EngineSettings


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


@dataclass
class _Progress:
    """A request in flight, and what it has sampled so far."""

    request: Request
    rng: np.random.Generator
    prompt_text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    total_entropy: float = 0.0


class Engine:
    def __init__(
        self, model: Transformer, folder: ModelFolder | None, settings: EngineSettings, max_pages: int | None = None
    ) -> None:
        """It serves one version of the weights. Its cache is as large as the settings allow, or `max_pages`."""
        self.model = model
        self._detokenizer = Detokenizer(folder)
        self._runner = ModelRunner(model, settings, max_pages)
        self.scheduler = Scheduler(self._runner.num_pages, settings.rollout_batch, settings.prefill_tokens)
        self._responses: dict[Request, Response] = {}
        """Of every request that is in flight or held."""
        self._in_flight: dict[Response, _Progress] = {}

    @property
    def has_unfinished(self) -> bool:
        return bool(self._in_flight)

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
        rng.random(len(response.tokens))  # Skip the numbers of earlier turns.
        self._responses[request] = response
        self._in_flight[response] = _Progress(request, rng, self._detokenizer.prompt_text(prompt_ids))

    def step(self) -> list[tuple[Request, Rollout]]:
        """Run one forward, if any request is in flight, and return those that it finished."""
        if not self._in_flight:
            return []
        batch = self.scheduler.schedule()
        draws = {}
        for response, row in batch.rows.items():
            progress = self._in_flight[response]
            draws[response] = Draw(row, progress.rng.random(), progress.request.sampling)
        # Sorting lets the runner draw for all responses with one distribution at once.
        responses = sorted(draws, key=lambda response: draws[response].sampling.distribution)
        tokens = self._runner.run(batch.segments, [draws[response] for response in responses])

        finished = []
        for response, token in zip(responses, tokens, strict=True):
            if rollout := self._append(response, token):
                finished.append((self._finish(response), rollout))
        return finished

    def release(self, request: Request) -> None:
        """Cancel a request in flight, or let go of a held one, and free its pages. Any other is left alone."""
        response = self._responses.pop(request, None)
        if response is not None:
            self._in_flight.pop(response, None)
            self.scheduler.remove(response)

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
        response.tokens.append(token.id)
        progress.token_ids.append(token.id)
        progress.logprobs.append(token.logprob)
        progress.total_entropy += token.entropy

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
        )

    def _finish(self, response: Response) -> Request:
        request = self._in_flight.pop(response).request
        if request.hold:
            self.scheduler.pause(response)
        else:
            self.release(request)
        return request
