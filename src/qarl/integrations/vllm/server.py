"""A vLLM server, over HTTP."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from qarl.errors import QarlError

VERSION = "0.32.0"


class ServerError(QarlError):
    """The server gave no answer, or a wrong one. The message has the cause alone: the sampler adds the remedy."""


class Server:
    """Each call has a connection of its own, so threads may share this. No proxy is used, and no redirect followed."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self.address = url, timeout, urlsplit(url)

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(self, path: str, **body: Any) -> Any:
        return self._call("POST", path, json.dumps(body).encode())

    def own_host(self) -> str:
        """This machine's address, on the network that leads to the server."""
        with closing(self._connection()) as connection:
            connection.connect()
            return connection.sock.getsockname()[0]

    def _call(self, method: str, path: str, body: bytes | None) -> Any:
        name = path.partition("?")[0]
        try:
            with closing(self._connection()) as connection:
                connection.request(method, path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except TimeoutError:
            raise ServerError(f"{name} gave no answer within --vllm-timeout, {self.timeout:g} seconds") from None
        except (OSError, HTTPException) as error:
            raise ServerError(f"{name} gave no answer: {error!s:.200}") from None
        if response.status != 200:
            raise ServerError(f"{name} answered {response.status}: {_reason(text):.400}")
        try:
            return json.loads(text or "null")
        except ValueError:
            raise ServerError(f"{name} did not answer in JSON") from None

    def _connection(self) -> HTTPConnection:
        kind = HTTPSConnection if self.address.scheme == "https" else HTTPConnection
        return kind(self.address.netloc, timeout=self.timeout)


def _reason(text: str) -> str:
    try:
        return " ".join(json.loads(text)["error"]["message"].split()).rstrip(".")
    except (ValueError, LookupError, TypeError, AttributeError):
        return " ".join(text.split())
