"""Giving a server new weights by vLLM's own sender, which broadcasts while the server's workers receive.

When one side of a broadcast fails, the other waits for it forever, and their NCCL group cannot be used again. So a
failed group is aborted. If the workers then answer, the next attempt makes a new group. If not, the run stops.
"""

import math
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.integrations.vllm.server import VERSION, Server, ServerError, ServerStuck
from qarl.integrations.vllm.transfer import Export

# How long to wait for a server that may be stuck.
_PATIENCE_SECONDS = 30
_USE_A_FOLDER = "or start the server without --weight-transfer-config, so that it reloads a folder."


class NcclTransfer:
    def __init__(self, server: Server, export: Export, device: torch.device) -> None:
        if not _has_nccl(device):
            raise QarlError(f"the vLLM server takes its weights over NCCL. Train on a GPU, {_USE_A_FOLDER}")
        try:
            from vllm.distributed.weight_transfer import nccl_engine
        except ImportError:
            remedy = f"Run pip install 'qarl-rl[vllm]', {_USE_A_FOLDER}"
            raise QarlError(f"NCCL needs vLLM {VERSION} here too. {remedy}") from None
        self.server = server
        self.group: _Group | None = None
        self._vllm = nccl_engine
        self._device = device
        self._host = _own_ipv4_address(server)
        described = []
        for name, tensor in export.tensors():
            described.append(nccl_engine.ParamMeta(name, tensor.dtype, tuple(tensor.shape)))
        self._source = _Source(export, described)

    def send(self, after_failure: bool) -> None:
        if self.group is None:
            self.group = _Group(Server(self.server.url, self.server.timeout))
        group = self.group
        try:
            group.run(lambda: self._broadcast(group, after_failure))
        except ServerError as error:
            self.group = None
            group.abort()
            if not self._workers_answer():
                raise ServerStuck(f"{error}, and its workers no longer answer, so it must be restarted") from error
            raise

    def close(self) -> None:
        if self.group is None:
            return
        # The run may be ending because the server hangs.
        with suppress(ServerError):
            self._impatient_server().post("/shutdown_weight_transfer_engine")
        self.group.abort()
        self.group = None

    def _broadcast(self, group: "_Group", after_failure: bool) -> None:
        # Each thread has a current device of its own, and vLLM reads the weights on other streams than wrote them.
        torch.cuda.set_device(self._device)
        torch.cuda.synchronize(self._device)
        if after_failure:
            # This is refused if the failed update is still open.
            with suppress(ServerError):
                group.start_weight_update()
            group.finish_weight_update()
        if group.sender is None:
            # The workers leave any earlier group, of this process or of another.
            group.shutdown_weight_transfer_engine()
            group.sender = self._new_sender(group)
        group.sender.send_weights()

    def _new_sender(self, group: "_Group") -> Any:
        with socket.create_server((self._host, 0)) as unused:
            port = unused.getsockname()[1]
        num_workers = group.server.get("/get_world_size")["world_size"]
        info = self._vllm.NCCLTrainerInitInfo(self._host, port, 1 + num_workers, self._source.can_be_packed(), rank=0)
        return self._vllm.NCCLTrainerWeightTransferEngine.trainer_init(info, client=group, source=self._source)

    def _workers_answer(self) -> bool:
        try:
            self._impatient_server().post("/collective_rpc", method="get_model_inspection")
        except ServerError:
            return False
        return True

    def _impatient_server(self) -> Server:
        return Server(self.server.url, min(self.server.timeout, _PATIENCE_SECONDS))


class _Group:
    """One NCCL group: vLLM's sender, and the calls that it makes to the server, as a `VLLMWeightSyncClient`.

    vLLM's own client obeys proxy variables, and drops the server's reason for an error.
    """

    def __init__(self, server: Server) -> None:
        self.server = server
        self.sender: Any = None
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def run(self, broadcast: Callable[[], None]) -> None:
        """Wait for a broadcast, which may never return, until it ends, either side fails or the time is up."""

        def report_outcome() -> None:
            try:
                broadcast()
            except Exception as error:  # It is raised by the thread that waits.
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)

        threading.Thread(target=report_outcome, daemon=True).start()
        try:
            error = self._outcomes.get(timeout=self.server.timeout)
        except Empty:
            limit = f"--vllm-timeout, {self.server.timeout:g} seconds"
            raise ServerError(f"the broadcast did not end within {limit}") from None
        if isinstance(error, ServerError):
            raise error
        if error is not None:
            raise ServerError(f"the broadcast failed: {error!s:.200}") from error

    def abort(self) -> None:
        """Free the threads that still wait on NCCL or on the server. They can make no further call."""
        self.server.hang_up()
        if self.sender is not None:
            self.sender.shutdown()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post_beside_nccl("/init_weight_transfer_engine", init_info=init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self.server.post("/shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self.server.post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post_beside_nccl("/update_weights", update_info=update_info)

    def finish_weight_update(self) -> None:
        self.server.post("/finish_weight_update")

    def _post_beside_nccl(self, path: str, **body: Any) -> None:
        """vLLM makes this call in another thread, and would see its failure only after NCCL had returned."""
        try:
            self.server.post(path, **body)
        except ServerError as error:
            self._outcomes.put(error)
            raise


@dataclass
class _Source:
    """vLLM's `WeightSource`."""

    export: Export
    described: list[Any]
    """A `ParamMeta` for each tensor."""

    def metadata(self) -> list[Any]:
        return self.described

    def can_be_packed(self) -> bool:
        """vLLM packs tensors end to end, and cannot view one that then starts off its type's alignment."""
        sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in self.described]
        return all(size % 8 == 0 for size in sizes)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.export.tensors():
            # vLLM changes streams between two tensors, which may be parts of one unpacked weight.
            torch.cuda.current_stream().synchronize()
            yield name, tensor


def _has_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


def _own_ipv4_address(server: Server) -> str:
    """Where the workers can reach this machine. vLLM's sender listens on IPv4 only, whatever the server does."""
    host = server.address.hostname or ""
    try:
        server_ipv4 = socket.gethostbyname("127.0.0.1" if host == "::1" else host)
        # Connecting a UDP socket sends nothing. It only chooses the interface that leads there.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((server_ipv4, server.address.port or 80))
            return route.getsockname()[0]
    except OSError:
        remedy = f"Give --vllm-url an IPv4 address or a name that has one, {_USE_A_FOLDER}"
        raise QarlError(f"vLLM's NCCL transfer needs IPv4, and {host} cannot be reached by it. {remedy}") from None
