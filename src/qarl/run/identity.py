"""What a run is: its settings and its data. A command that resumes it must agree with both.

qarl.json is the record, and marks a folder as a run. config.toml cannot serve: users edit it and pass it as a recipe.
"""

import json
import os
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import tomli_w
import xxhash

from qarl.errors import QarlError
from qarl.run import files
from qarl.settings import flag

FORMAT = 1
RECORD = "qarl.json"
CONFIG = "config.toml"
# It is a safetensors file. With that suffix, vLLM would take it for weights of a saved learner.
CALIBRATION = "calibration.tensors"

FIRST_NUMERICS: dict[str, Any] = {"tbpo_band": "fixed", "kv_cache": "bf16", "calibration": "none", "backward": "float"}
"""Settings that change what is computed, with the values that a run made before they existed has.

A resumed run keeps its own value of any of these that the command leaves out.
"""


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    """What can change while the settings stay the same, by a noun such as "training data (--data)"."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Names the run to a tracker, across resumes."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["format"] <= FORMAT:
                return cls(FIRST_NUMERICS | dict(record["settings"]), dict(record["fingerprints"]), record["id"])
        except (ValueError, KeyError, TypeError):
            raise QarlError(f"{folder / RECORD} is damaged. Put back a copy, or choose a new --out.") from None
        raise QarlError(
            f"{folder} has run format {record['format']}, and this qarl reads up to {FORMAT}. Upgrade qarl."
        )

    @property
    def is_run(self) -> bool:
        """False for the record in a folder that `Learner.save` wrote."""
        return "out" in self.settings

    def write_record(self, folder: Path) -> None:
        record = {"format": FORMAT, **asdict(self)}
        files.write_text(folder / RECORD, json.dumps(record, indent=1) + "\n")

    def write(self, folder: Path) -> None:
        self.write_record(folder)
        files.write_text(folder / CONFIG, tomli_w.dumps(_without_none(self.settings)))

    def refuse_changes(self, new: Self, fixed: Collection[str], defaults: Mapping[str, Any], folder: Path) -> None:
        """`defaults` stand in for settings that did not exist when the run began."""
        before = {**defaults, **self.settings}
        after = {**defaults, **new.settings}
        changes = []
        for name in sorted(fixed):
            if before.get(name) != after.get(name):
                changes.append(f"{flag(name)} was {_show(before.get(name))} and is now {_show(after.get(name))}")
        if changes:
            raise QarlError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                "Use the earlier settings to resume it, or a new --out to start another."
            )


def digest(parts: Iterable[Any]) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def _show(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.200}"


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings that a run was trained with. Empty for any other path, even one too long to exist."""
    return Identity.read(folder).settings if os.path.isfile(folder / RECORD) else {}  # noqa: PTH113
