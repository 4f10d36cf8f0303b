"""Running a request's job and sending its result, for as long as the client stays."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from qarl.episodes.tool_calls import ToolCallParser
from qarl.serve.errors import ApiError
from qarl.serve.formats import Format, Json
from qarl.serve.reader import ChoiceReader
from qarl.serve.vocabulary import Vocabulary
from qarl.serve.worker import Job, Worker

# A stream looks for new tokens this often, in seconds, and sends at most so many in a chunk. A chunk costs server and
# client together a good part of what a small model's token does, so a busy server sends fewer and larger ones.
_QUIET_PACE = 0.02, 1
_BUSY_PACE = 0.2, 64
_BUSY_ABOVE_RESPONSES = 8


class Reply(Response):
    def __init__(
        self, worker: Worker, job: Job, format: Format, vocabulary: Vocabulary, parser: ToolCallParser | None
    ) -> None:
        super().__init__()
        self._worker = worker
        self._job = job
        self._format = format
        self._readers = [ChoiceReader(choice, vocabulary, parser, format.continues_prompt) for choice in job.choices]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = asyncio.wrap_future(self._job.outcome)
        self._worker.submit(self._job)
        watcher = asyncio.create_task(self._cancel_when_gone(receive))
        try:
            if self._format.body.stream:
                headers = {"cache-control": "no-cache"}
                stream = StreamingResponse(self._events(outcome), media_type="text/event-stream", headers=headers)
                await stream.stream_response(send)
            else:
                error = await outcome
                response = error_response(error) if error else await asyncio.to_thread(self._whole)
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.cancel(self._job)

    async def _cancel_when_gone(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(self._job)

    def _whole(self) -> Response:
        choices = []
        for index, reader in enumerate(self._readers):
            piece = reader.read()
            assert piece is not None
            choices.append(self._format.choice(index, piece))
        return JSONResponse(self._format.completion(choices, self._usage()))

    async def _events(self, outcome: asyncio.Future[ApiError | None]) -> AsyncIterator[str]:
        for opening in self._format.openings():
            yield _event(opening)
        has_ended = False
        while not has_ended:
            pause, most_tokens = _BUSY_PACE if self._worker.num_responses > _BUSY_ABOVE_RESPONSES else _QUIET_PACE
            await asyncio.wait([outcome], timeout=pause)
            has_ended = outcome.done()
            if has_ended and (error := outcome.result()):
                yield _event(error.body())
                return
            async for event in self._new_events(most_tokens):
                yield event
        if self._format.body.stream_options.include_usage:
            yield _event(self._format.completion([], self._usage()))
        yield "data: [DONE]\n\n"

    async def _new_events(self, most_tokens: int) -> AsyncIterator[str]:
        for index, reader in enumerate(self._readers):
            while piece := reader.read(most_tokens):
                choice = self._format.choice(index, piece)
                if piece.text or piece.finish_reason or choice["logprobs"]:
                    yield _event(self._format.completion([choice]))
                await asyncio.sleep(0)  # A reader that has fallen behind takes turns with the others.

    def _usage(self) -> Json:
        choices = self._job.choices
        prompt_tokens = sum(len(choice.prompt_ids) for choice in choices if choice.sample_index == 0)
        completion_tokens = sum(len(choice.tokens) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)


def _event(data: Json) -> str:
    """In ASCII, since some clients also split lines at characters such as U+2028."""
    return f"data: {json.dumps(data)}\n\n"
