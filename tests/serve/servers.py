"""A real server on a free loopback port, in this process, with an engine that a test can pause and look into."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai

from qarl.model.folder import ModelFolder
from qarl.sample.engine import Engine
from qarl.sample.policy import load_model
from qarl.sample.policy_settings import PolicySettings
from qarl.serve.server import Server
from qarl.serve.settings import ServerSettings

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class WatchedEngine(Engine):
    steps_left = float("inf")
    """At 0 it stands still."""
    poison = None
    """A prompt that fails every step that it is in."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.all_pages = len(self.scheduler.free_pages)
        self.prompts = []
        self.most_running = 0

    def submit(self, request):
        super().submit(request)
        self.prompts.append(request.prompt_ids)

    def step(self):
        if self.steps_left <= 0 or not self.has_unfinished:
            time.sleep(0.002)
            return []
        self.steps_left -= 1
        finished = super().step()
        self.most_running = max(self.most_running, len(self.scheduler.running))
        if self.poison in self.scheduler.prompts:
            raise RuntimeError("out of memory \x1b[2J")
        return finished

    @contextmanager
    def pausing(self, after=0):
        self.steps_left = after
        try:
            yield
        finally:
            self.steps_left = float("inf")

    @property
    def num_responses(self):
        return len(self._responses)

    @property
    def pages_in_use(self):
        return self.all_pages - len(self.scheduler.free_pages)


class Served:
    def __init__(self, server, engine, name, port, api_key):
        self.server, self.engine, self.name, self.port = server, engine, name, port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=api_key or "none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def send(self, path, body, headers=None, method="POST"):
        """The connection, with its reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def ask(self, *request, **keywords):
        with closing(self.send(*request, **keywords)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())


@contextmanager
def serving(model, server_settings=None, **settings):
    folder, settings = ModelFolder(model), PolicySettings.parse({"calibration": "none"} | settings)
    engine = WatchedEngine(load_model(folder, settings), folder, settings.engine)
    server_settings = ServerSettings.parse(server_settings or {})
    server = Server(engine, folder, settings.prompts, server_settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A slow reader is felt soon.
        served = Served(server, engine, folder.name, listener.getsockname()[1], server_settings.api_key)
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            yield served
        finally:
            served.client.close()
            server.stop()
            thread.join()
