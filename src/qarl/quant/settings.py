"""The settings of quantization. Checking them does not import torch."""

from typing import Annotated, Literal

from pydantic import Field

from qarl.settings import OneOrMore, Settings

SchemeName = Literal["bf16", "w8a8", "w4a8", "w4a16", "fp8"]
CacheName = Literal["bf16", "int8"]


class QuantSettings(Settings):
    scheme: SchemeName = "w8a8"
    """The formats of weights and activations in the rollouts."""
    calibration: Literal["auto", "none"] = "auto"
    """With auto, rounding is fitted to text that the model writes, and small updates reach the codes. With none, each
    weight is rounded to nearest."""
    group_size: Annotated[int, Field(gt=0, le=1024, multiple_of=8)] | None = None
    """How many 4-bit weights share a scale. By default the largest of 128, 64 and 32 that fits every layer."""
    scale_rule: Literal["search", "absmax"] = "search"
    """How 4-bit scales are chosen: the least error among several clippings, or from the largest weight alone."""
    unquantized: OneOrMore[str] = Field(default_factory=list)
    """Layers to leave in bf16, by any run of parts of their names: down_proj, layers.0, layers.*.self_attn."""
    head_scheme: SchemeName = "bf16"
    """The scheme of the LM head."""


class CacheSettings(Settings):
    """Apart from `QuantSettings`, since the cache has no part in the weights' codes."""

    kv_cache: CacheName | None = None
    """The format of cached keys and values, for the sampler and the learner alike. By default int8, which takes about
    half the memory; bf16 with --scheme bf16 or --sampler vllm."""

    def for_scheme(self, scheme: SchemeName) -> CacheName:
        return self.kv_cache or ("bf16" if scheme == "bf16" else "int8")
