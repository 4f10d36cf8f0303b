"""What a request must get past: who may call, how many at once, how much they send and how slowly."""

import asyncio
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qarl.serve.errors import ApiError
from qarl.serve.reply import error_response
from qarl.serve.settings import ServerSettings, is_loopback

MOST_BODY_BYTES = 4 << 20
PATIENCE_SECONDS = 60.0
"""How long a client may take to send its body, or may leave a stream unread. It holds a place meanwhile."""


class Guard:
    """ASGI middleware, since a request keeps its place until the last byte of its stream."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._num_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._refusal(Headers(scope=scope)):
            await error_response(error)(scope, receive, send)
        elif scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif self._num_requests >= self._settings.max_requests:
            message = f"The server has {self._num_requests} requests, which is its --max-requests. Try again soon."
            await error_response(ApiError(message, code="rate_limit_exceeded", status=429))(scope, receive, send)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        self._num_requests += 1
        try:
            with suppress(ClientDisconnect):
                await self._app(scope, receive, send_in_time)
        finally:
            self._num_requests -= 1

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._settings.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._settings.api_key.encode()):
                return None
            return ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)
        # Any web page can make a browser call the loopback. The browser then sends the page's Origin, or, if the
        # page's own name was made to lead here, that name as the Host.
        if "origin" in headers or not _names_the_loopback(headers.get("host", "localhost")):
            message = "Without --api-key, this server answers no web page, and only to localhost or a loopback address."
            return ApiError(message, status=403)
        return None


async def read_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MOST_BODY_BYTES} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {PATIENCE_SECONDS:g} seconds.", status=408) from None
    return bytes(body)


def _names_the_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
