"""Recipes: TOML files of settings, the user's own or bundled."""

import os
import tomllib
from pathlib import Path
from typing import Any

from qarl.errors import QarlError
from qarl.rewards.settings import GRADERS
from qarl.settings import user_path
from qarl.training.settings import TrainSettings

BUNDLED = Path(__file__).parent.parent / "recipes"
_LARGEST = 1 << 20
_LENGTHS = {"steps", "epochs"}
_BUILT_IN = ("arithmetic", *GRADERS)
_INPUTS = {"model", "data", "eval_data", "reward"}


def resolve(recipe: str | Path | None, given: dict[str, Any]) -> TrainSettings:
    """The recipe's settings, overridden by those given."""
    values = {} if recipe is None else _read(recipe)
    given = {name: value for name, value in given.items() if value is not None or name not in _LENGTHS}
    if given.keys() & _LENGTHS:
        values.pop("steps", None)
        values.pop("epochs", None)
    if "reward" in given:
        values.pop("reward_weights", None)
    return TrainSettings.parse(values | given)


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def _read(recipe: str | Path) -> dict[str, Any]:
    if not isinstance(recipe, str | os.PathLike):
        raise QarlError(f"the recipe cannot be {recipe!r:.60}. Give a TOML file's path, and settings as keywords.")
    bundled = recipe in bundled_names()
    path = BUNDLED / f"{recipe}.toml" if bundled else user_path(recipe)
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise QarlError(
            f"the recipe {recipe} cannot be read: {error.strerror}. Give a TOML file or {', '.join(bundled_names())}. "
            "A model goes after --model."
        ) from None
    if len(data) > _LARGEST:
        raise QarlError(f"the recipe {recipe} is over 1 MiB. If it holds problems, give it to --data.")
    try:
        values = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise QarlError(f"the recipe {recipe} is not valid TOML in UTF-8: {error}. Mend it there.") from None
    values = {name.replace("-", "_"): value for name, value in values.items()}
    inputs = () if bundled else values.keys() & _INPUTS
    return values | {name: _beside(path.parent, values[name]) for name in inputs}


def _beside(folder: Path, value: Any) -> Any:
    """An input that lies beside its recipe is found from any working folder. Any other value stays as it is."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if not isinstance(value, str) or (name := value.partition(":")[0]) in ("", *_BUILT_IN):
        return value
    return f"{folder.absolute()}/{value}" if not Path(name).is_absolute() and os.path.exists(folder / name) else value  # noqa: PTH110
