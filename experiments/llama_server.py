"""Asking llama.cpp about a GGUF file, through a `llama-server` of our own on the loopback."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROGRAM = shutil.which("llama-server")
_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 120


class Scores(NamedTuple):
    logprobs: Tensor
    """Of each of a response's tokens."""
    likeliest: list[int]
    """The token that greedy decoding would take in its place."""


@dataclass(frozen=True)
class LlamaServer:
    port: int

    def post(self, path: str, **body: Any) -> Any:
        status, answer = self._request("POST", path, json.dumps(body))
        if status != HTTPStatus.OK:
            raise RuntimeError(f"llama-server answered {path} with {status}: {answer}")
        return answer

    def is_ready(self) -> bool:
        status, _ = self._request("GET", "/health")
        return status == HTTPStatus.OK

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return self.post("/tokenize", content=text, add_special=add_special)["tokens"]

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The prompt that the file's chat template and tokenizer make."""
        return self.tokenize(self.post("/apply-template", messages=messages)["prompt"], add_special=True)

    def force(self, prompt_ids: list[int], token: int, **options: Any) -> Any:
        """A completion that can only be `token`. The probabilities that come with it are those without the bias."""
        return self.post("/completion", prompt=prompt_ids, temperature=0, logit_bias=[[token, 1000]], **options)

    def score(self, prompt_ids: list[int], token_ids: list[int]) -> Scores:
        """The server scores only what it generates, and only tokens that are whole characters."""
        logprobs, likeliest = [], []
        for index, token in enumerate(token_ids):
            answer = self.force(prompt_ids + token_ids[:index], token, n_predict=1, n_probs=1)
            [scored] = answer["completion_probabilities"]
            assert scored["id"] == token
            logprobs.append(scored["logprob"])
            likeliest.append(scored["top_logprobs"][0]["id"])
        return Scores(torch.tensor(logprobs), likeliest)

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, Any]:
        with closing(HTTPConnection(_HOST, self.port, timeout=_PATIENCE_SECONDS)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)


@contextmanager
def serving(model: Path) -> Iterator[LlamaServer]:
    assert PROGRAM
    command = [PROGRAM, "--model", model, "--host", _HOST, "--port", "0", "--offline", "--no-webui", "--no-warmup"]
    command += ["--threads", str(torch.get_num_threads()), "--parallel", "1", "--ctx-size", "512", "--cache-ram", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield _once_ready(process, Path(log.name))
        finally:
            process.kill()


def _once_ready(process: subprocess.Popen[bytes], log: Path) -> LlamaServer:
    """The server takes a free port, and tells it in its log."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if address := re.search(rb"listening on http://[\d.]+:(\d+)\s", log.read_bytes()):
            server = LlamaServer(int(address[1]))
            if server.is_ready():
                return server
        time.sleep(0.01)
    raise RuntimeError(f"llama-server did not start:\n{log.read_text(errors='replace')[-3000:]}")
