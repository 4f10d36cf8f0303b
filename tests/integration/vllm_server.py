"""A real vLLM server on a free loopback port, in the Python that runs the tests."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from qarl.integrations.vllm.server import Server, ServerError
from qarl.integrations.vllm.starting import SERVE_FLAGS

# Of tiny models that vLLM's kernels take.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 128}
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "HF_HUB_OFFLINE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# With this, the engine runs the model in its own process, and starts sooner.
_ENVIRONMENT["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# conda-forge's oneDNN needs its own C++ library, and torch would load the system's first.
if (_library := Path(sys.prefix, "lib/libstdc++.so.6")).exists():
    _ENVIRONMENT["LD_PRELOAD"] = str(_library)
_SMALL = "--enforce-eager --max-model-len 256 --kv-cache-memory-bytes 256M --gpu-memory-utilization 0.2"


@contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), *SERVE_FLAGS, *_SMALL.split(), *flags]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | ON_LOOPBACK | _ENVIRONMENT | {"PYTHONPATH": paths}
    log, server = model.with_suffix(".log"), Server(f"http://127.0.0.1:{port}", 300)
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while not _is_up(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(server):
    with suppress(ServerError):
        return server.get("/version")
