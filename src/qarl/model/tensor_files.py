"""The tensors in some safetensors files, by name."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from qarl.errors import QarlError

FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class Header(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    def __init__(self, files: list[Path]) -> None:
        self.headers: dict[str, Header] = {}
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    self.headers[name] = Header(path, name, tuple(stored.get_shape()), stored.get_dtype())

    @contextmanager
    def opened(self) -> Iterator[Callable[[Header], Tensor]]:
        """Gives a function that reads a tensor. Opening a file parses its whole header, so each is opened once."""
        with ExitStack() as stack:
            open_once = functools.cache(lambda path: stack.enter_context(_open(path)))
            yield lambda header: open_once(header.file).get_tensor(header.name)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise QarlError(f"{path} cannot be read ({error}). Download or copy it again.") from None
