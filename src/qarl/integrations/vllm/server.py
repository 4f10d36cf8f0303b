"""A vLLM server, over HTTP."""

import json
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from qarl.errors import QarlError

VERSION = "0.32.0"


class ServerError(QarlError):
    """The server gave no answer, or a wrong one. The message has the cause alone: the sampler adds the remedy."""


class ServerStuck(ServerError):
    """The server cannot take another call until it is restarted, so trying again would only hang."""


class Server:
    """Each call has a connection of its own, so threads may share this. No proxy is used, and no redirect followed."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.address = urlsplit(url)
        self.timeout = timeout
        self._open_sockets: set[socket.socket] = set()
        self._has_hung_up = False

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(self, path: str, **body: Any) -> Any:
        return self._call("POST", path, json.dumps(body).encode())

    def hang_up(self) -> None:
        """Make the calls that other threads are waiting on fail now, and all later ones too."""
        self._has_hung_up = True
        for open_socket in self._open_sockets.copy():
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def _call(self, method: str, path: str, body: bytes | None) -> Any:
        name = path.partition("?")[0]
        try:
            status, text = self._exchange(method, path, body)
        except TimeoutError:
            raise ServerError(f"{name} gave no answer within --vllm-timeout, {self.timeout:g} seconds") from None
        except (OSError, HTTPException) as error:
            raise ServerError(f"{name} gave no answer: {error!s:.200}") from None
        if status != 200:
            raise ServerError(f"{name} answered {status}: {_reason(text):.400}")
        try:
            return json.loads(text or "null")
        except ValueError:
            raise ServerError(f"{name} did not answer in JSON") from None

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, str]:
        connection_type = HTTPSConnection if self.address.scheme == "https" else HTTPConnection
        with closing(connection_type(self.address.netloc, timeout=self.timeout)) as connection:
            connection.connect()
            open_socket = connection.sock
            self._open_sockets.add(open_socket)
            try:
                if self._has_hung_up:
                    raise ConnectionAbortedError("the call was given up")
                connection.request(method, path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
            finally:
                self._open_sockets.discard(open_socket)


def _reason(text: str) -> str:
    """vLLM's own message if the answer has one, and otherwise all of it, on one line."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        text = json.loads(text)["error"]["message"].rstrip().rstrip(".")
    return " ".join(text.split())
