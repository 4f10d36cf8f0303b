"""Giving a server new weights: what any way must do, and the way through a folder. nccl.py has the other.

vLLM counts the values that each layer has been given, and keeps the count when an update fails half-way. The next
update then ends that layer early and drops or refuses its last tensors. So after a failure, each way first makes
the server finish an empty update, which clears the counts.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from torch import Tensor

from qarl.integrations.vllm.server import Server, ServerError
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


@dataclass
class FolderTransfer:
    server: Server
    export: Export
    source: ModelFolder
    out: Path
    """The server must see it under the same path. It exists only during an update."""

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
