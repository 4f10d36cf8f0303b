"""Data sets on the Hugging Face hub or in a folder, through the optional `datasets` library."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qarl.data.new_readings import note_new_reading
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
    config, split = _config_and_split(qualifier)
    is_saved = (Path(name) / "state.json").is_file() or (Path(name) / "dataset_dict.json").is_file()
    try:
        if is_saved:
            return _slice_saved(name, datasets.load_from_disk(name), split, held_out)
        loaded = datasets.load_dataset(name, config or None, split=split or None)
        return choose_split(name, loaded, split, held_out)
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
    if split:
        wanted = [split]
    else:
        wanted = list(SPLITS[1:] if held_out else SPLITS[:1])
        if len(loaded) == 1:
            wanted.extend(loaded)
    for name in wanted:
        if name in loaded:
            log.info("%s: reading the %s split", label, name)
            return loaded[name]
    raise QarlError(
        f"{label} has no {wanted[0]} split (it has: {', '.join(map(str, loaded))}). "
        "Name one, as in NAME::SPLIT or, from Python, data[SPLIT]."
    )


def _config_and_split(qualifier: str) -> tuple[str, str]:
    # The colon of a slice, as in train[:100], separates nothing.
    first, *rest = re.split(r":(?![^\[]*\])", qualifier, maxsplit=1)
    if rest:
        return first, rest[0]
    is_split = "[" in first or re.split(r"[_+]", first)[0] in SPLITS
    return ("", first) if is_split else (first, "")


def _slice_saved(label: str, saved: Any, split: str, held_out: bool) -> Any:
    """`datasets` slices what it loads, but not what `save_to_disk` wrote."""
    import datasets

    if "[" not in split:
        return choose_split(label, saved, split, held_out)
    name = split.partition("[")[0]
    rows = choose_split(label, saved, name, held_out)
    [part] = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows)})
    note_new_reading(f"The slice {split} of a saved data set is no longer ignored.")
    return rows.select(range(part.from_, part.to))
