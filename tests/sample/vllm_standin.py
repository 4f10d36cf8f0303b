"""A stand-in for vLLM on loopback, which fails on request. tests/integration/test_vllm.py runs the real one."""

import json
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors.torch import load_file

import qarl
from qarl.export.folder import export
from qarl.training.samplers import make_sampler
from qarl.training.settings import TrainSettings

_BROKEN = {"error": {"message": "Broken."}}


def exported(model, out, **settings):
    export(str(model), out, "compressed-tensors", {"scheme": "w8a8"} | settings, plain_experts=True)
    return out


def connected(model, out, **settings):
    """The sampler of a run, without the run."""
    settings = TrainSettings.parse({"model": model, "data": "arithmetic", "out": out, "sampler": "vllm"} | settings)
    return make_sampler(settings, qarl.Learner(model, device="cpu", **dict(settings.quant)))


class Standin:
    def __init__(self, served, policy):
        """Its tokens are `policy`'s, whatever weights it is sent."""
        self.policy = policy
        self.model = {"dtype": "torch.bfloat16", "logprobs_mode": "processed_logprobs", "max_model_len": 512}
        self.model |= {"model": str(served), "quantization": "compressed-tensors", "layers": "W8A8Int8"}
        self.version, self.transfer, self.label, self.paused = "0.32.0", None, "default", False
        self.reloads, self.requests, self.change_choice, self.error = [], [], dict, 0.01
        self.nccl_calls = []
        self.faults = defaultdict(list)
        """By path or remote method, what its next calls meet: an HTTP status, "hang", "drop", or None for no fault."""

    def answer(self, path, body):
        match path:
            case "/version":
                return {"version": self.version}
            case "/server_info":
                return {"vllm_config": {"model_config": self.model, "weight_transfer_config": self.transfer}}
            case "/pause" | "/resume":
                self.paused = path == "/pause"
            case "/weight_info":
                return {"weight_version": self.label}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "get_model_inspection":
                return {"results": [self.model["layers"]]}
            case "reload_weights":
                assert self.paused
                folder = body["kwargs"].get("weights_path")
                self.reloads.append(load_file(Path(folder, "model.safetensors")) if folder else {})
            case "/inference/v1/generate":
                assert not self.paused
                self.requests.append(body)
                parameters = body["sampling_params"]
                rollouts = self.policy.generate(
                    [body["token_ids"]], parameters["n"], parameters["max_tokens"], 1.0, parameters["seed"], True
                )
                return {"choices": [self.choice(*each) for each in enumerate(rollouts)]}
            case "/get_world_size":
                return {"world_size": 1}
            case _ if "weight" in path:
                self.nccl_calls.append(path)
            case _:
                raise AssertionError(path)

    def choice(self, index, rollout):
        tokens, logprobs = rollout.token_ids, (rollout.logprobs - self.error).tolist()
        choice = {
            "index": index,
            "finish_reason": "length",
            "token_ids": tokens,
            "logprobs": {"content": [{"token_id": t, "logprob": p} for t, p in zip(tokens, logprobs, strict=True)]},
            "weight_versions": [{"version": self.label, "start": 0, "end": len(tokens)}],
        }
        return self.change_choice(choice)


@contextmanager
def serving(served, policy, host="127.0.0.1"):
    standin, ended, turn = Standin(served, policy), threading.Event(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def handle_call(self):
            path, body = self.path.partition("?")[0], self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(body or "{}")
            path = body["method"] if path == "/collective_rpc" else path
            fault = standin.faults[path].pop(0) if standin.faults[path] else None
            if fault == "hang":
                ended.wait()
            elif fault != "drop":
                with turn:
                    answer = _BROKEN if fault else standin.answer(path, body)
                self.send_response(fault or 200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST = handle_call

        def log_message(self, *_):
            pass

    class Loopback(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Loopback((host, 0), Handler) as server:
        standin.url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield standin
        finally:
            ended.set()
            server.shutdown()
