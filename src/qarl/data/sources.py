"""What `--data` can name: a file, a folder, a hub data set, a built-in task, or rows in memory."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qarl.data.arithmetic import arithmetic
from qarl.data.hub import SPLITS, choose_split, load_split
from qarl.data.readers.data_file import open_file
from qarl.data.readers.formats import has_file_suffix, read_file
from qarl.data.rows import Row, make_row
from qarl.data.tasks import products, treasure_hunts
from qarl.errors import QarlError

Source = str | Iterable[Any]

_BUILT_IN = {"arithmetic": arithmetic, "products": products, "treasure-hunts": treasure_hunts}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def label_of(source: Source, held_out: bool) -> str:
    """The source's name in messages. Rows in memory go by the setting that gave them."""
    if isinstance(source, str):
        return source
    return "eval_data" if held_out else "data"


def is_builtin(source: Source) -> bool:
    return isinstance(source, str) and source.partition(":")[0] in _BUILT_IN


def read_rows(source: Source, held_out: bool, named: Collection[str] = ()) -> list[Row]:
    """`held_out` picks the split of a source that has several and names none."""
    label = label_of(source, held_out)
    if not isinstance(source, str):
        return _numbered(label, source, held_out)
    if is_builtin(source):
        return _numbered(label, _builtin_rows(source, held_out), held_out)
    path, qualifier = _locate(source)
    if path is None:
        return _numbered(label, _hub_rows(source, held_out), held_out)
    if path.is_dir():
        _refuse_tables(source, path)
        return _numbered(label, load_split(str(path), qualifier, held_out), held_out)
    file_label = source.removesuffix(f":{qualifier}")
    return read_file(open_file(file_label, path, named, sheet=qualifier))


def absolute(source: str) -> str:
    """The same source, named so that it is found from any folder."""
    path, qualifier = _locate(source)
    if path is None:
        return source
    return f"{path.absolute()}:{qualifier}" if qualifier else str(path.absolute())


def set_names(sources: Sequence[Source]) -> list[str]:
    """Short, distinct names that are safe in a metric's key: `gsm8k/test.jsonl` is `gsm8k-test`."""
    short_names = [_name(source, with_folder=False) for source in sources]
    names: list[str] = []
    for source, base in zip(sources, short_names, strict=True):
        if short_names.count(base) > 1:
            base = _name(source, with_folder=True)
        name = base
        number = 1
        while name in names:
            number += 1
            name = f"{base}-{number}"
        names.append(name)
    return names


def _builtin_rows(source: str, held_out: bool) -> list[dict[str, Any]]:
    name, _, split = source.partition(":")
    if split not in ("", "train", "test"):
        raise QarlError(f"{name} has no {split} split. Use {name}:train or {name}:test.")
    return _BUILT_IN[name](held_out=split == "test" if split else held_out)


def _hub_rows(source: str, held_out: bool) -> Any:
    name, _, qualifier = source.partition(":")
    if not _HUB_NAME.fullmatch(name) or has_file_suffix(name):
        raise QarlError(f"{source}: no such file. Give a file's path, a hub data set as OWNER/NAME, or arithmetic.")
    return load_split(name, qualifier, held_out)


def _refuse_tables(source: str, folder: Path) -> None:
    """`datasets` would guess the types of a table's cells, and turn 025 into 25."""
    for file in sorted(folder.rglob("*")):
        if {".csv", ".tsv", ".xlsx"}.intersection(file.suffixes):
            raise QarlError(f"{source} is a folder of tables. Name the files themselves, such as {file}.")


def _name(source: Source, with_folder: bool) -> str:
    if not isinstance(source, str):
        return "held-out"
    path, qualifier = _locate(source)
    if path is None:
        name = source if with_folder else source.split("/")[-1]
    else:
        path = path.absolute()
        unpacked_name = re.sub(r"(?i)\.gz$", "", path.name)
        stem = path.name if path.is_dir() else Path(unpacked_name).stem
        # A name such as test or train-00000 says too little by itself.
        is_vague = re.split(r"[-_.]\d", stem.lower())[0] in SPLITS
        folder = path.parent.name if is_vague or with_folder else ""
        name = f"{folder}:{stem}:{qualifier}"
    return re.sub(r"[^\w.]+", "-", name).strip("-.") or "held-out"


def _locate(source: str) -> tuple[Path | None, str]:
    """The longest start of `source` that is a file or folder, and the sheet, config or split after it."""
    parts = [] if is_builtin(source) else source.split(":")
    for count in range(len(parts), 0, -1):
        try:
            path = Path(":".join(parts[:count])).expanduser()
            if parts[0] and path.exists():
                return path, ":".join(parts[count:])
        except (OSError, RuntimeError):  # Too long for a path, or the home of no user
            continue
    return None, ""


def _numbered(label: str, rows: Any, held_out: bool) -> list[Row]:
    """Rows from a list of dicts, a Dataset, a DatasetDict or a DataFrame."""
    if isinstance(rows, Mapping):
        if not rows or not all(hasattr(split, "features") for split in rows.values()):
            raise QarlError(f"{label} is a dict. Give a list with a dict for each problem, or a Dataset.")
        rows = choose_split(label, rows, "", held_out)
    if hasattr(rows, "iterrows"):
        with_nones = rows.astype(object).where(rows.notna(), None)
        rows = with_nones.to_dict("records")
    return [make_row(f"{label}, row {number}", values) for number, values in enumerate(rows, 1)]
