"""The two ways of giving a server new weights.

vLLM counts the values that each layer has been given, and keeps the count when an update fails half-way. The next
update then ends that layer early and drops or refuses its last tensors. So after a failure, each way first makes
the server finish an empty update, which clears the counts.
"""

import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import TimeoutError as PoolTimeout
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from qarl.errors import QarlError
from qarl.integrations.vllm.server import VERSION, Server, ServerError
from qarl.model.folder import ModelFolder
from qarl.model.saving import write_folder


class Export(Protocol):
    changes: dict[str, Any]
    """What the model's config.json gains."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The present weights, as a checkpoint has them."""


class Transfer(Protocol):
    def send(self, after_failure: bool) -> None:
        """Replace every weight of a paused server."""

    def close(self) -> None: ...


class FolderTransfer:
    """The server must see `out` under the same path. It exists only during an update."""

    def __init__(self, server: Server, export: Export, source: ModelFolder, out: Path) -> None:
        self.server, self.export, self.source, self.out = server, export, source, out

    def send(self, after_failure: bool) -> None:
        try:
            tensors = ((name, tensor.cpu()) for name, tensor in self.export.tensors())
            write_folder(self.out, self.source, tensors, self.export.changes)
            if after_failure:
                self.server.post("/collective_rpc", method="reload_weights", kwargs={"weights_iterator": []})
            self.server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(self.out)})
        except ServerError as error:
            raise ServerError(f"{error} (the server must be able to read {self.out.parent})") from None
        except (OSError, SafetensorError) as error:
            raise ServerError(f"{self.out} cannot be written: {error!s:.200}") from error
        finally:
            shutil.rmtree(self.out, ignore_errors=True)

    def close(self) -> None:
        """It holds nothing between updates."""


class NcclTransfer:
    """vLLM's own sender, which broadcasts while the server's workers receive."""

    def __init__(self, server: Server, export: Export, device: torch.device) -> None:
        remedy = "or start the server without --weight-transfer-config, so that it reloads a folder."
        if not _has_nccl(device):
            raise QarlError(f"the vLLM server takes its weights over NCCL. Train on a GPU, {remedy}")
        try:
            from vllm.distributed.weight_transfer import nccl_engine
        except ImportError:
            raise QarlError(f"NCCL needs vLLM {VERSION} here too. Run pip install 'qarl-rl[vllm]', {remedy}") from None
        self.server, self.export, self.device, self.vllm = server, export, device, nccl_engine
        self.described = [self.vllm.ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in export.tensors()]
        self.sender: Any = None

    def send(self, after_failure: bool) -> None:
        # A broadcast whose receiver is gone never returns. Its thread and its group are then left behind.
        sender, self.sender = self.sender, None
        with ThreadPool(1) as pool:
            try:
                self.sender = pool.apply_async(self._send, (sender, after_failure)).get(self.server.timeout)
            except PoolTimeout:
                limit = f"--vllm-timeout, {self.server.timeout:g} seconds"
                raise ServerError(f"the broadcast did not end within {limit}") from None
            except (RuntimeError, OSError) as error:
                raise ServerError(f"the broadcast failed: {error!s:.200}") from error

    def close(self) -> None:
        if self.sender:
            with suppress(ServerError):
                # The run may be ending because the server hangs.
                _Client(Server(self.server.url, min(self.server.timeout, 10))).shutdown_weight_transfer_engine()
            self.sender.shutdown()
            self.sender = None

    def _send(self, sender: Any, after_failure: bool) -> Any:
        # Each thread has a current device of its own, and vLLM reads the weights on other streams than wrote them.
        torch.cuda.set_device(self.device)
        torch.cuda.synchronize(self.device)
        client = _Client(self.server)
        if after_failure:
            # This is refused if the failed update is still open.
            with suppress(ServerError):
                client.start_weight_update()
            client.finish_weight_update()
        if not sender:
            client.shutdown_weight_transfer_engine()
            sender = self._connect(client)
        sender.send_weights()
        return sender

    def _connect(self, client: "_Client") -> Any:
        host = self.server.own_host()
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            port = probe.getsockname()[1]
        workers = self.server.get("/get_world_size")["world_size"]
        # vLLM packs tensors end to end, and cannot view one that then starts off its type's alignment.
        packed = all(torch.Size(each.shape).numel() * each.dtype.itemsize % 8 == 0 for each in self.described)
        group = self.vllm.NCCLTrainerInitInfo(host, port, 1 + workers, packed, rank=0)
        source = _Source(self.export, self.described)
        return self.vllm.NCCLTrainerWeightTransferEngine.trainer_init(group, client=client, source=source)


def _has_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


class _Source:
    """vLLM's `WeightSource`."""

    def __init__(self, export: Export, described: list[Any]) -> None:
        self.export, self.described = export, described

    def metadata(self) -> list[Any]:
        return self.described

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for pair in self.export.tensors():
            # vLLM changes streams between two tensors, which may be parts of one unpacked weight.
            torch.cuda.current_stream().synchronize()
            yield pair


class _Client:
    """vLLM's `VLLMWeightSyncClient`. Its own obeys proxy variables, and drops the server's reason for an error."""

    def __init__(self, server: Server) -> None:
        self.server = server

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.server.post("/init_weight_transfer_engine", init_info=init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self.server.post("/shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self.server.post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.server.post("/update_weights", update_info=update_info)

    def finish_weight_update(self) -> None:
        self.server.post("/finish_weight_update")
