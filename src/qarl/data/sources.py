"""What `--data` can name: a file, a folder, a hub data set, `arithmetic`, or rows in memory."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qarl.data.arithmetic import arithmetic
from qarl.data.hub import SPLITS, choose_split, load_split
from qarl.data.readers.files import SUFFIXES, read_file
from qarl.data.rows import Row, make_row
from qarl.errors import QarlError

Source = str | Iterable[Any]


def label_of(source: Source, held_out: bool) -> str:
    return source if isinstance(source, str) else "eval_data" if held_out else "data"


def is_builtin(source: Source) -> bool:
    return isinstance(source, str) and source.partition(":")[0] == "arithmetic"


def read_rows(source: Source, held_out: bool, named: Collection[str] = ()) -> list[Row]:
    """`held_out` picks the split of a source that has several and names none."""
    label = label_of(source, held_out)
    if not isinstance(source, str):
        return _numbered(label, source, held_out)
    path, qualifier = _locate(source)
    name, _, hub_qualifier = source.partition(":")
    if is_builtin(source):
        splits = {"train": arithmetic(held_out=False), "test": arithmetic(held_out=True)}
        split = hub_qualifier.lstrip(":") or ("test" if held_out else "train")
        if split not in splits:
            raise QarlError(f"arithmetic has no {split} split. Use arithmetic:train or arithmetic:test.")
        return _numbered(label, splits[split], held_out)
    if path is None:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.lower().endswith(SUFFIXES):
            raise QarlError(f"{source}: no such file. Give a file's path, a hub data set as OWNER/NAME, or arithmetic.")
        return _numbered(label, load_split(name, hub_qualifier, held_out), held_out)
    if not path.is_dir():
        return read_file(source.removesuffix(f":{qualifier}"), path, named, qualifier)
    # `datasets` would guess the types of their cells, and turn 025 into 25.
    if tables := sorted(file for file in path.rglob("*") if {".csv", ".tsv", ".xlsx"} & set(file.suffixes)):
        raise QarlError(f"{source} is a folder of tables. Name the files themselves, such as {tables[0]}.")
    return _numbered(label, load_split(str(path), qualifier, held_out), held_out)


def absolute(source: str) -> str:
    """The same source, named so that it is found from any folder."""
    path, qualifier = _locate(source)
    return source if path is None else f"{path.absolute()}{':' if qualifier else ''}{qualifier}"


def set_names(sources: Sequence[Source]) -> list[str]:
    """Short, distinct names that are safe in a metric's key: `gsm8k/test.jsonl` is `gsm8k-test`."""
    short = [_name(source, with_folder=False) for source in sources]
    names: list[str] = []
    for source, base in zip(sources, short, strict=True):
        if short.count(base) > 1:
            base = _name(source, with_folder=True)
        name, number = base, 1
        while name in names:
            number += 1
            name = f"{base}-{number}"
        names.append(name)
    return names


def _name(source: Source, with_folder: bool) -> str:
    if not isinstance(source, str):
        return "held-out"
    path, qualifier = _locate(source)
    if path is None:
        name = source if with_folder else source.split("/")[-1]
    else:
        path = path.absolute()
        stem = path.name if path.is_dir() else Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
        vague = re.split(r"[-_.]\d", stem.lower())[0] in SPLITS
        name = f"{path.parent.name if vague or with_folder else ''}:{stem}:{qualifier}"
    return re.sub(r"[^\w.]+", "-", name).strip("-.") or "held-out"


def _locate(source: str) -> tuple[Path | None, str]:
    """The longest start of `source` that is a file or folder, and the sheet, config or split after it."""
    parts = [] if is_builtin(source) else source.split(":")
    for count in range(len(parts), 0, -1):
        try:
            path = Path(":".join(parts[:count])).expanduser()
            if parts[0] and path.exists():
                return path, ":".join(parts[count:])
        except (OSError, RuntimeError):
            continue
    return None, ""


def _numbered(label: str, rows: Any, held_out: bool) -> list[Row]:
    if isinstance(rows, Mapping):
        if not rows or not all(hasattr(split, "features") for split in rows.values()):
            raise QarlError(f"{label} is a dict. Give a list with a dict for each problem, or a Dataset.")
        rows = choose_split(label, rows, "", held_out)
    if hasattr(rows, "iterrows"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return [make_row(f"{label}, row {number}", values) for number, values in enumerate(rows, 1)]
