"""Data sets on the Hugging Face hub or in a folder, through the optional `datasets` library."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qarl.errors import QarlError

log = logging.getLogger(__name__)

SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


def load_split(name: str, qualifier: str, held_out: bool) -> Any:
    """Load a hub name or a folder. `qualifier` is empty, `CONFIG`, `SPLIT` or `CONFIG:SPLIT`."""
    try:
        import datasets
    except ImportError:
        raise QarlError(
            f"{name} is not a file. To read it as a hub data set or folder, run: pip install 'qarl-rl[datasets]'"
        ) from None
    config, colon, split = qualifier.partition(":")
    if not colon and re.split(r"[\[_]", config)[0] in SPLITS:
        config, split = "", config
    try:
        if (Path(name) / "state.json").is_file() or (Path(name) / "dataset_dict.json").is_file():
            return choose_split(name, datasets.load_from_disk(name), split, held_out)
        return choose_split(name, datasets.load_dataset(name, config or None, split=split or None), split, held_out)
    except QarlError:
        raise
    except Exception as error:  # `datasets` has no common base for its errors and those of its HTTP client.
        raise QarlError(
            f"{name} is not a file, and could not be loaded as a data set: {error!s:.400}\n"
            f"Check the name. A config and a split are given as {name}:CONFIG:SPLIT."
        ) from None


def choose_split(label: str, loaded: Any, split: str, held_out: bool) -> Any:
    if not isinstance(loaded, Mapping):
        return loaded
    usual = [*(SPLITS[1:] if held_out else SPLITS[:1]), *(loaded if len(loaded) == 1 else ())]
    for name in [split] if split else usual:
        if name in loaded:
            log.info("%s: reading the %s split", label, name)
            return loaded[name]
    raise QarlError(
        f"{label} has no {split or usual[0]} split (it has: {', '.join(map(str, loaded))}). "
        "Name one, as in NAME::SPLIT or, from Python, data[SPLIT]."
    )
