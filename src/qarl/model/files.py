"""Paths and JSON files of models. Importing this does not import torch."""

import json
import os
from pathlib import Path
from typing import Any

from qarl.errors import QarlError

_LARGEST_JSON = 64 << 20


def local_path(model: str | Path) -> Path | None:
    """None if there is no such path, as for a hub name."""
    # pathlib's own methods raise on an unknown user, and on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is larger than 64 MiB")
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
    except FileNotFoundError:
        raise QarlError(
            f"{path.parent} has no {path.name}. Name a model folder, a run folder or a hub model."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise QarlError(f"{path} cannot be read: {error}. Download or copy it again.") from None
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
