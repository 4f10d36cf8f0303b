"""The settings that make a model into a policy, and those that a run folder hands on."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from qarl.data.prompts import PromptSettings
from qarl.kernels.settings import DeviceSettings
from qarl.model.stored_prompts import stored_prompts
from qarl.quant.settings import CacheSettings, QuantSettings
from qarl.run.identity import stored_settings
from qarl.sample.settings import EngineSettings
from qarl.settings import Composed, only, user_path


@dataclass(frozen=True)
class PolicySettings(Composed):
    """The keywords of `qarl.load`."""

    hardware: DeviceSettings
    quant: QuantSettings
    cache: CacheSettings
    prompts: PromptSettings
    engine: EngineSettings


def inherited(model: str | os.PathLike[str], names: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and for a run folder the run's own values of the other `names`. An export brings only its prompts."""
    stored = stored_settings(user_path(model)) or stored_prompts(model)
    # A run is often read on another machine than the one that made it.
    wanted = set(names) - {"device"}
    # A group size or a list of unquantized layers belongs to the scheme that it was chosen for.
    if given.get("scheme", stored.get("scheme")) != stored.get("scheme"):
        wanted -= QuantSettings.model_fields.keys() - {"calibration"}
    return only(stored, wanted) | given
