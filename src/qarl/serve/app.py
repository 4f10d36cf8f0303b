"""The endpoints. Each turns a body into a job for the worker."""

import asyncio
import logging
import time
import traceback

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from qarl.data.prompts import PromptSettings
from qarl.model.folder import ModelFolder
from qarl.serve.bodies import Body, ChatBody, TextBody
from qarl.serve.errors import ApiError
from qarl.serve.formats import ChatFormat, Json, TextFormat
from qarl.serve.guard import Guard, read_body
from qarl.serve.prompts import PromptEncoder
from qarl.serve.reply import Reply, error_response
from qarl.serve.settings import ServerSettings
from qarl.serve.vocabulary import Vocabulary
from qarl.serve.worker import FAILED, Choice, Job, Worker

logger = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 4096
MOST_REPLY_TOKENS = 1 << 20
"""Over all of a request's choices, counting each of the top log-probs as a token."""


class Endpoints:
    def __init__(self, folder: ModelFolder, prompts: PromptSettings, worker: Worker, max_length: int) -> None:
        self._name = folder.name
        self._worker = worker
        self._max_length = max_length
        self._encoder = PromptEncoder(folder, prompts, max_length)
        self._vocabulary = Vocabulary(folder)
        self._created = int(time.time())

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._name)]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "qarl"}
        return card | {"max_model_len": self._max_length}

    # A long prompt takes a while to tokenize, so both of these do it on another thread.
    async def chat_completions(self, request: Request) -> Response:
        return await asyncio.to_thread(self._chat_reply, await read_body(request))

    async def completions(self, request: Request) -> Response:
        return await asyncio.to_thread(self._text_reply, await read_body(request))

    def _chat_reply(self, content: bytes) -> Reply:
        body = ChatBody.parse(content)
        self._check_model(body.model)
        prompt_ids, parser = self._encoder.encode_chat(body)
        format = ChatFormat(body, self._name, self._vocabulary)
        return Reply(self._worker, self._job(body, [prompt_ids]), format, self._vocabulary, parser)

    def _text_reply(self, content: bytes) -> Reply:
        body = TextBody.parse(content)
        self._check_model(body.model)
        prompts = [self._encoder.encode_text(prompt) for prompt in body.prompt]
        format = TextFormat(body, self._name, self._vocabulary)
        return Reply(self._worker, self._job(body, prompts), format, self._vocabulary, parser=None)

    def _job(self, body: Body, prompts: list[list[int]]) -> Job:
        """Each prompt gets the random numbers that it would get alone."""
        longest = max(map(len, prompts))
        room = self._max_length - longest
        max_tokens = body.max_tokens or min(room, DEFAULT_MAX_TOKENS)
        if max_tokens > room:
            message = (
                f"This model's maximum context length is {self._max_length} tokens, and the prompt has {longest}. "
                f"Lower max_tokens to {room}."
            )
            raise ApiError(message, "max_tokens", "context_length_exceeded")
        reply_tokens = len(prompts) * body.n * max_tokens * (1 + (body.num_top_logprobs or 0))
        if reply_tokens > MOST_REPLY_TOKENS:
            message = (
                f"The reply could hold {reply_tokens} tokens and top log-probs, and the limit is {MOST_REPLY_TOKENS}. "
                "Lower max_tokens or n."
            )
            raise ApiError(message, "max_tokens")

        choices = []
        for prompt_ids in prompts:
            sampling = body.sampling(max_tokens)
            choices += [Choice(prompt_ids, sampling, sample_index) for sample_index in range(body.n)]
        return Job(choices)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"There is no model {name!r:.80}. This server has {self._name!r}."
            raise ApiError(message, "model", "model_not_found", status=404)


def make_app(endpoints: Endpoints, settings: ServerSettings) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.get("/v1/models")(endpoints.models)
    app.get("/v1/models/{name:path}")(endpoints.model)
    app.post("/v1/chat/completions")(endpoints.chat_completions)
    app.post("/v1/completions")(endpoints.completions)
    app.add_middleware(Guard, settings=settings)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}. The endpoints are GET /v1/models, POST /v1/chat/completions and /v1/completions."
        return error_response(ApiError(message, status=error.status_code))
    logger.error("a request failed.\n%s", "".join(traceback.format_exception(error)))
    return error_response(FAILED)
