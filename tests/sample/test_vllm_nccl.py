"""Failed broadcasts and IPv6, with stand-ins for the server and for vLLM's sender."""

import socket
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from sample.vllm_standin import connected, exported, serving

import qarl
from qarl.errors import QarlError, StepFailed
from qarl.integrations.vllm import nccl
from qarl.sample.sampling import Sampling

INIT = "/init_weight_transfer_engine"


class Sender:
    """Calls the server as vLLM 0.32's does. Like it, it listens on IPv4 only, and is of no use after a failure."""

    def __init__(self, info, client, faults):
        self.client, self.faults, self.aborted, self.has_failed = client, faults, threading.Event(), False
        socket.create_server((info.host, info.port), family=socket.AF_INET).close()
        client.init_weight_transfer_engine({})

    def send_weights(self):
        assert not self.has_failed
        fault = self.faults.pop(0) if self.faults else None
        self.has_failed = fault is not None
        self.client.start_weight_update()
        pool = ThreadPoolExecutor(1)
        self.call = pool.submit(self.client.update_weights, {})
        pool.shutdown(wait=False)
        if fault == "raise":
            raise RuntimeError("NCCL error")
        if fault == "wait":
            self.aborted.wait(60)
        self.call.result()
        self.client.finish_weight_update()

    def shutdown(self):
        self.aborted.set()


@pytest.fixture
def vllm(monkeypatch):
    state = SimpleNamespace(senders=[], faults=[])

    def trainer_init(info, client, source):
        state.senders.append(Sender(info, client, state.faults))
        return state.senders[-1]

    engine = SimpleNamespace(
        ParamMeta=namedtuple("ParamMeta", "name dtype shape"),
        NCCLTrainerInitInfo=namedtuple("Info", "host port world_size packed rank"),
        NCCLTrainerWeightTransferEngine=SimpleNamespace(trainer_init=trainer_init),
    )
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", SimpleNamespace(nccl_engine=engine))
    monkeypatch.setattr(nccl, "_has_nccl", lambda device: True)
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda device: None)
    return state


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    return exported(tiny_model(), tmp_path_factory.mktemp("served"))


@pytest.fixture
def server(served, tiny_model, request):
    host = getattr(request, "param", "127.0.0.1")
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    with serving(served, qarl.load(tiny_model()), host) as standin:
        standin.transfer = {"backend": "nccl"}
        yield standin


@pytest.fixture
def connect(tiny_model, tmp_path, server):
    return lambda **settings: closing(connected(tiny_model(), tmp_path, vllm_url=server.url, **settings))


def sample(sampler):
    return list(sampler.stream([[1, 2]], Sampling(max_new_tokens=2)))


@pytest.mark.parametrize(
    ("sender_fault", "server_fault", "timeout", "cause"),
    [("raise", None, 60, "NCCL error"), ("wait", 500, 60, "answered 500"), ("wait", None, 2, "did not end within")],
    ids=["our side", "the server's side", "neither answers"],
)
def test_a_failed_group_is_aborted_and_the_retry_makes_a_new_one(
    vllm, server, connect, caplog, sender_fault, server_fault, timeout, cause
):
    with connect(vllm_timeout=timeout) as sampler:
        sampler.load(0)
        vllm.faults.append(sender_fault)
        server.faults["/update_weights"] = [server_fault]
        sampler.load(1)
        sampler.load(2)
        assert [sender.aborted.is_set() for sender in vllm.senders] == [True, False]
        assert cause in caplog.text and "attempt 2" not in caplog.text
        assert sample(sampler)
    assert vllm.senders[1].aborted.is_set()


def test_workers_that_are_stuck_in_a_broadcast_stop_the_run_with_no_retry(vllm, server, connect, monkeypatch):
    monkeypatch.setattr(nccl, "_PATIENCE_SECONDS", 0.2)
    with connect() as sampler:
        sampler.load(0)
        vllm.faults.append("raise")
        server.faults["/update_weights"] = ["hang"]
        server.faults["get_model_inspection"] = ["hang"]
        sampler.load(1)
        with pytest.raises(StepFailed, match=r"NCCL error.*must be restarted"):
            sample(sampler)
    assert server.nccl_calls.count(INIT) == 1
    # Python waits for this thread before it exits.
    assert isinstance(vllm.senders[0].call.exception(timeout=60), QarlError)


@pytest.mark.parametrize("transfer", [{"backend": "nccl"}, None], ids=["nccl", "folder"])
@pytest.mark.parametrize("server", ["::1"], indirect=True)
def test_a_server_on_ipv6_takes_weights_and_samples(vllm, server, connect, transfer):
    server.transfer = transfer
    with connect() as sampler:
        sampler.load(0)
        assert sample(sampler)
    assert (len(vllm.senders), len(server.reloads)) == ((1, 0) if transfer else (0, 1))


def test_nccl_to_a_server_without_ipv4_is_refused_before_the_workers_wait(vllm, server, connect, monkeypatch):
    def no_address(host):
        raise socket.gaierror

    monkeypatch.setattr(socket, "gethostbyname", no_address)
    with pytest.raises(QarlError, match=r"needs IPv4.*without --weight-transfer-config"):
        connect()
    assert not server.nccl_calls
