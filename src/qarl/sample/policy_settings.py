"""The settings that make a model into a policy, and those that a run folder hands on."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from qarl.data.prompts import PromptSettings
from qarl.kernels.settings import DeviceSettings
from qarl.model.brought_settings import stored_prompts, stored_quantization
from qarl.quant.settings import CacheName, CacheSettings, QuantSettings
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

    @property
    def kv_cache(self) -> CacheName:
        return self.cache.for_scheme(self.quant.scheme)

    def to_store(self, exclude: Collection[str] = ()) -> dict[str, Any]:
        """With the cache that is used, so that a run does not depend on the default."""
        return super().to_store(exclude) | {"kv_cache": self.kv_cache}


def inherited(model: str | os.PathLike[str], names: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and the model's own values of the other `names`: a run's settings, or an export's prompts and scheme."""
    stored = stored_settings(user_path(model)) or stored_prompts(model) | stored_quantization(model)
    # A run is often read on another machine than the one that made it.
    return _with_stored(stored, set(names) - {"device"}, given)


def with_own_scheme(model: str, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and the other settings with which a quantized checkpoint keeps its codes."""
    return _with_stored(stored_quantization(model), set(QuantSettings.model_fields), given)


def _with_stored(stored: dict[str, Any], wanted: set[str], given: dict[str, Any]) -> dict[str, Any]:
    # A group size or a list of unquantized layers belongs to the scheme that it was chosen for.
    if given.get("scheme", stored.get("scheme")) != stored.get("scheme"):
        wanted -= QuantSettings.model_fields.keys() - {"calibration"}
        # Whoever asks for bf16 wants the unquantized model.
        if given["scheme"] == "bf16":
            wanted -= {"kv_cache"}
    return only(stored, wanted) | given
