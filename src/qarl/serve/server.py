"""The server's two threads, from start to stop."""

import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from qarl.data.prompts import PromptSettings
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.sample.engine import Engine
from qarl.serve.app import Endpoints, make_app
from qarl.serve.settings import ServerSettings
from qarl.serve.worker import Worker

# How long a stop waits for clients to take their last bytes.
_GRACE_SECONDS = 2


class Server:
    def __init__(self, engine: Engine, folder: ModelFolder, prompts: PromptSettings, settings: ServerSettings) -> None:
        if engine.max_length == 0:
            raise QarlError("the cache has no room for a response. Raise --kv-cache-gib.")
        self._worker = Worker(engine)
        config = uvicorn.Config(
            make_app(Endpoints(folder, prompts, self._worker, engine.max_length), settings),
            ws="none",
            lifespan="off",
            # The app logs its own failures. uvicorn would add what clients sent, and a traceback for each that stalls.
            log_config=None,
            log_level="critical",
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The engine stays on the calling thread, which has torch's threads and its device."""
        with ThreadPoolExecutor(1) as http_thread:
            serving = http_thread.submit(self._http.run, [listener])
            serving.add_done_callback(lambda _: self._worker.close())
            try:
                self._worker.run()
            finally:
                self._http.should_exit = True
        serving.result()

    def stop(self) -> None:
        """Unfinished requests get an error. Any thread may call this, and so may a signal's handler."""
        self._worker.stop()
        self._http.should_exit = True
