"""`qarl serve` as a command. What it answers is tested in tests/serve."""

import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
from training.runs import train

import qarl
from qarl.cli import main, serve


@pytest.fixture
def addresses(monkeypatch):
    """Where the command would listen. Nothing is bound."""
    asked = []

    def refuse(address, family):
        asked.append(address)
        raise OSError(0, "not in this test")

    monkeypatch.delenv("QARL_API_KEY", raising=False)
    monkeypatch.setattr(serve.socket, "create_server", refuse)
    return asked


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "example.com", "localhost.example.com"])
def test_any_host_but_the_loopback_needs_a_key(addresses, monkeypatch, capsys, host):
    monkeypatch.setenv("QARL_API_KEY", "")
    assert main(["serve", "absent", "--host", host]) == main(["serve", "absent", "--host", host, "--api-key", ""]) == 2
    assert addresses == [] and "--host" in capsys.readouterr().err


def test_the_default_is_the_loopback_and_a_key_may_come_from_the_environment(addresses, monkeypatch):
    main(["serve", "absent"])
    monkeypatch.setenv("QARL_API_KEY", "sesame")
    main(["serve", "absent", "--host", "192.0.2.1"])
    assert addresses == [("127.0.0.1", 8000), ("192.0.2.1", 8000)]


def test_a_bad_key_is_not_shown(addresses, capsys):
    assert main(["serve", "absent", "--api-key", "open sesame"]) == 2
    assert addresses == [] and "sesame" not in capsys.readouterr().err


def test_a_busy_port_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "./absent", "--port", str(port)]) == 2
    assert re.fullmatch(rf"error: cannot listen on 127.0.0.1, port {port}: .*--port.*\n", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_is_served_as_it_was_trained_until_a_signal(tiny_model, tmp_path, number):
    run = tmp_path / "run"
    train(tiny_model(max_position_embeddings=8192), run, scheme="w4a16", group_size=32, system_prompt="Be brief.")
    [expected] = qarl.load(run).generate(["Hi"], 1, 12, seed=3)

    command = [sys.executable, "-m", "qarl", "serve", str(run), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"QARL_API_KEY": "k"}) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+/v1", line)))
            client = openai.OpenAI(base_url=url, api_key="k", http_client=openai.DefaultHttpxClient(trust_env=False))
            messages = [{"role": "user", "content": "Hi"}]
            reply = client.chat.completions.create(
                model=str(run), messages=messages, max_tokens=12, seed=3, logprobs=True
            )
            assert [entry.logprob for entry in reply.choices[0].logprobs.content] == expected.logprobs.tolist()

            endless = {"max_tokens": 8000, "n": 8, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(model=str(run), prompt="\x1b[2J", stream=True, **endless)
            next(stream)
            server.send_signal(number)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
