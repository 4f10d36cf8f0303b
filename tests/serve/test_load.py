"""Many clients at once, and clients that misbehave."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from serve.servers import CHAT, TEXT, serving, user, wait_until

from qarl.serve import guard

LONG = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True}


def is_idle(engine):
    return engine.num_responses == engine.pages_in_use == 0


def test_a_seeded_request_is_the_same_under_load_while_pages_run_out(tiny_model, policy):
    def options(index):
        return {"seed": index, "temperature": [1.0, 0.7, 0][index % 3], "top_p": [1.0, 0.9][index % 2]}

    def ask(index):
        stream = index % 4 == 0
        reply = served.chat(user("Hi" * (index % 7 + 1)), max_tokens=40, logprobs=True, stream=stream, **options(index))
        choices = [chunk.choices[0] for chunk in reply][1:] if stream else reply.choices
        return [entry.logprob for choice in choices for entry in choice.logprobs.content]

    with serving(tiny_model(), kv_cache_gib=1e-4, prefill_tokens=24) as served, ThreadPoolExecutor(32) as pool:
        with served.engine.pausing():
            replies = pool.map(ask, range(32))
            wait_until(lambda: served.engine.num_responses == 32)
        for index, logprobs in enumerate(replies):
            [alone] = policy.generate([user("Hi" * (index % 7 + 1))], 1, 40, **options(index))
            assert logprobs == alone.logprobs.tolist()
        assert served.engine.most_running > 4 and served.engine.scheduler.preemptions > 0
        assert is_idle(served.engine)


def test_the_context_that_a_small_cache_states_always_fits(tiny_model):
    with serving(tiny_model(), kv_cache_gib=2e-5) as served:
        context = served.client.models.retrieve(served.name).max_model_len
        assert 16 < context < 512
        for length in (1, 16, 17):
            assert served.ask(TEXT, LONG | {"prompt": "x" * length, "max_tokens": context - length})[0] == 200
        assert served.ask(TEXT, LONG | {"max_tokens": context})[1]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 5], ids=["waiting", "running"])
def test_a_client_that_leaves_frees_its_pages(served, stream, steps):
    engine = served.engine
    with engine.pausing(after=steps):
        with closing(served.send(TEXT, LONG | {"n": 3, "stream": stream})):
            wait_until(lambda: engine.num_responses == 3 and engine.steps_left == 0)
            assert steps == 0 or engine.pages_in_use
        wait_until(lambda: is_idle(engine))


def test_excess_requests_are_turned_away_until_a_place_is_free(tiny_model):
    with serving(tiny_model(), {"max_requests": 2}) as served:
        with served.engine.pausing(), closing(served.send(TEXT, LONG)), closing(served.send(TEXT, LONG)):
            wait_until(lambda: served.engine.num_responses == 2)
            with pytest.raises(openai.RateLimitError, match="--max-requests"):
                served.complete("Hi")
            assert served.client.models.list().data
        wait_until(lambda: is_idle(served.engine))
        for _ in range(3):
            assert served.ask(TEXT, b"{")[0] == 400
            assert served.complete("Hi", max_tokens=1).choices


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_is_refused(served, is_chunked):
    body = b" " * (guard.MOST_BODY_BYTES + 1)
    status, reply = served.ask(CHAT, iter([body]) if is_chunked else body)
    assert status == 413 and str(guard.MOST_BODY_BYTES) in reply["error"]["message"]


def test_a_body_that_never_comes_is_not_waited_for(served, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE_SECONDS", 0.05)
    assert served.ask(TEXT, b"{", {"Content-Length": "100"})[0] == 408


def unread_stream(served):
    body = json.dumps(LONG | {"n": 2, "logprobs": 20, "stream": True}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", served.port))
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.parametrize("is_too_slow", [False, True])
def test_a_slow_reader_holds_up_nobody_and_at_length_loses_its_place(tiny_model, monkeypatch, is_too_slow):
    if is_too_slow:
        monkeypatch.setattr(guard, "PATIENCE_SECONDS", 0.3)
    with serving(tiny_model(), {"max_requests": 2 - is_too_slow}) as served, unread_stream(served) as slow:
        wait_until(lambda: served.engine.prompts and is_idle(served.engine))
        wait_until(lambda: served.ask(TEXT, {"prompt": "Hi"})[0] == 200)
        assert (b"data: [DONE]" in slow.makefile("rb").read()) != is_too_slow


def test_a_request_that_breaks_a_step_fails_alone(served, policy, monkeypatch, caplog):
    engine, options = served.engine, {"max_tokens": 30, "seed": 4, "extra_body": {"ignore_eos": True}}
    monkeypatch.setattr(engine, "poison", (7, 7))
    with ThreadPoolExecutor() as pool:
        with engine.pausing(after=10):
            stream = served.complete([1, 2], **options, stream=True, logprobs=0)
            chunks = [next(stream) for _ in range(10)]
            bad, good = pool.submit(served.complete, [7, 7]), pool.submit(served.complete, [1, 2], **options)
            wait_until(lambda: engine.num_responses == 3)
        [expected] = policy.generate([[1, 2]], 1, 30, seed=4, ignore_eos=True)
        assert "".join(chunk.choices[0].text for chunk in [*chunks, *stream]) == expected.text
        assert good.result().choices[0].text == expected.text
        assert isinstance(bad.exception(), openai.InternalServerError)
    with pytest.raises(openai.APIError, match="failed on this request"):
        list(served.complete([7, 7], stream=True))
    assert "out of memory" in caplog.text and is_idle(engine)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://example.com", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8000"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "["}, 403),
    ],
    ids=str,
)
def test_without_a_key_web_pages_are_refused(served, headers, status):
    assert served.ask(TEXT, {"prompt": "Hi", "max_tokens": 1}, headers)[0] == status


def test_with_a_key_every_path_needs_it(tiny_model):
    with serving(tiny_model(), {"api_key": "sesame"}) as served:
        assert served.complete("Hi", max_tokens=1, extra_headers={"Host": "example.com"}).choices
        for headers in [{}, *({"Authorization": each} for each in ("Bearer sesam", "Basic sesame", "Bearer é"))]:
            for method, path in [("POST", TEXT), ("GET", "/v1/models")]:
                status, reply = served.ask(path, None, headers, method)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
