"""Writes that survive a kill or a power cut: a name holds the whole old content or the whole new one.

Work in progress has a name that ends in `.partial`. Nothing reads it, and `sweep` removes it.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from qarl.errors import QarlError

PARTIAL = ".partial"
_RESUME = "Nothing saved earlier is lost. Free some space or mend the cause, then run the same command again."


@contextmanager
def writing(path: Path, remedy: str = _RESUME) -> Iterator[None]:
    """Turn a full disk, or any other refusal to write, into a `QarlError`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise QarlError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}. {remedy}") from error


def write_text(path: Path, text: str) -> None:
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to. That file takes the place of `path` once the block has ended."""
    draft = _partial(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block has filled it."""
    draft = _partial(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for entry in [*draft.rglob("*"), draft]:
            sync(entry)
        # No portable call swaps two folders. `recover` mends a kill between these two renames.
        if path.exists():
            path.rename(_previous(path))
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        recover(path)


def recover(path: Path) -> None:
    """Undo or finish a replacement of `path` that was interrupted."""
    if _previous(path).exists() and not path.exists():
        _previous(path).rename(path)
    remove(_previous(path))


def remove(path: Path) -> None:
    """Remove a file or folder if it is there. A half-removed folder is never seen under its name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_partial(path)))
    else:
        path.unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    for leftover in list(folder.glob(f"*.[0-9]*{PARTIAL}")):
        remove(leftover)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def numbered(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries that `step_name` named, by rising step."""
    by_step = {}
    for path in sorted(folder.glob(f"step-*{suffix}")):
        number = path.name.removeprefix("step-").removesuffix(suffix)
        if number.isdecimal():
            by_step[int(number)] = path
    return dict(sorted(by_step.items()))


def step_name(step: int, suffix: str = "") -> str:
    return f"step-{step:06d}{suffix}"


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")
