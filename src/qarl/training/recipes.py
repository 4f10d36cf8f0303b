"""Recipes: TOML files of settings, the user's own or bundled."""

import os
import tomllib
from pathlib import Path
from typing import Any

from qarl.data.readers.text import decode_text
from qarl.episodes.settings import under_our_name, without_default_reward
from qarl.errors import QarlError
from qarl.learn.objectives import OBJECTIVES
from qarl.rewards.settings import GRADERS
from qarl.run.identity import FIRST_NUMERICS, stored_settings
from qarl.run.settings import RunSettings
from qarl.settings import only, user_path
from qarl.training.settings import ADVANTAGE_NAMES, TrainSettings

BUNDLED = Path(__file__).parent.parent / "recipes"
_LARGEST = 1 << 20
_LENGTHS = {"steps", "epochs"}
# Settings that may name a file, and their values that never do.
_INPUTS = {"model", "data", "eval_data", "reward", "objective", "advantage", "tools", "environment"}
_BUILT_IN = ("arithmetic", *GRADERS, *OBJECTIVES, *ADVANTAGE_NAMES)


def resolve(recipe: str | Path | None, given: dict[str, Any]) -> TrainSettings:
    """The recipe's settings, overridden by those given. Numerics that both leave out are those of the run in `out`."""
    values = {} if recipe is None else _read(recipe)
    given = under_our_name(given)
    for name in _LENGTHS:
        if given.get(name) is None:
            given.pop(name, None)
    # A length that is given replaces the recipe's, whether that is in steps or in epochs.
    if given.keys() & _LENGTHS:
        values.pop("steps", None)
        values.pop("epochs", None)
    if "reward" in given:
        values.pop("reward_weights", None)
    values = without_default_reward(values | given)
    out = RunSettings.parse(only(values, ["out"])).out
    return TrainSettings.parse(only(stored_settings(user_path(out)), FIRST_NUMERICS) | values)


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
    text = decode_text(f"the recipe {recipe}", data)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise QarlError(f"the recipe {recipe} is not valid TOML: {error}. Mend it there.") from None
    values = {name.replace("-", "_"): value for name, value in values.items()}
    inputs = () if bundled else values.keys() & _INPUTS
    return values | {name: _beside(path.parent, values[name]) for name in inputs}


def _beside(folder: Path, value: Any) -> Any:
    """An input that lies beside its recipe is found from any working folder. Any other value stays as it is."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if not isinstance(value, str):
        return value
    name = value.partition(":")[0]
    if not name or name in _BUILT_IN or Path(name).is_absolute():
        return value
    return f"{folder.absolute()}/{value}" if os.path.exists(folder / name) else value  # noqa: PTH110
