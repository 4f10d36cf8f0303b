"""The settings of sampling and of the engine."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from qarl.errors import QarlError
from qarl.settings import Incidental, OneOrMore, Settings

MOST_SAMPLES = 1 << 16
MOST_RESPONSES = 1 << 20
HOST_CACHE_GIB = 2.0
_HOST_NAME = r"([\w-]{1,63}\.)*[\w-]{1,63}"
_IPV6_HOST = r"\[[\da-fA-F:]+\]"
_ADDRESS = re.compile(rf"https?://({_HOST_NAME}|{_IPV6_HOST})(:(?P<port>\d{{1,5}}))?/?", re.ASCII)


class SamplingSettings(Settings):
    max_new_tokens: int = Field(256, gt=0)
    """The longest response, in tokens."""
    temperature: float = Field(1.0, ge=0, le=1e4)
    """The sampling temperature. 0 is greedy, which only evaluation allows."""
    top_k: int = Field(0, ge=-1)
    """Sample among this many tokens only; 0 or -1 is all. Training refuses it; `qarl eval` allows it."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that add up to this probability. Training refuses any but 1."""
    stop: OneOrMore[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a response, as base models need. The graded text stops before them."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the samples and of the problems' order."""

    @field_validator("temperature")
    @classmethod
    def _divides_safely(cls, temperature: float) -> float:
        if 0 < temperature < 1e-4:
            raise ValueError("it must be 0, or at least 0.0001")
        return temperature


class SamplerSettings(Settings):
    sampler: Literal["builtin", "vllm"] = "builtin"
    """What generates the rollouts: our own engine, or a vLLM server that you have started."""
    vllm_url: Annotated[str | None, Incidental] = None
    """The vLLM server's address, such as http://localhost:8000."""
    vllm_timeout: Annotated[float, Incidental] = Field(1800, gt=0, le=1e6)
    """The most seconds to wait for vLLM to answer one prompt, or to take one update of the weights."""

    @field_validator("vllm_url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        match = _ADDRESS.fullmatch(url)
        if not match or int(match["port"] or 0) >= 2**16:
            raise ValueError("give a scheme, a host and a port with no path, such as http://localhost:8000")
        urlsplit(url)  # This raises ValueError for a malformed IPv6 address.
        return url.rstrip("/")

    @model_validator(mode="after")
    def _has_a_server(self) -> Self:
        if self.sampler == "vllm" and not self.vllm_url:
            raise ValueError("--sampler vllm needs its server's address. Give --vllm-url http://HOST:PORT.")
        if self.sampler != "vllm" and self.vllm_url:
            raise ValueError("--vllm-url applies only to --sampler vllm. Add that, or leave it out.")
        return self

    def check_temperature(self, temperature: float) -> None:
        """vLLM raises a lower temperature to 0.01, so its samples would not be the learner's. It refuses one over 2."""
        if self.sampler == "vllm" and not 0.01 <= temperature <= 2:
            raise QarlError("vLLM needs a --temperature from 0.01 to 2. Change it, or use --sampler builtin.")


class EngineSettings(Settings):
    kv_cache_gib: Annotated[float | None, Incidental] = Field(None, gt=0)
    """The most memory that the KV cache takes: by default 2 GiB on a CPU, and 80% of what is free on a GPU. Beyond it
    responses wait their turn, and the samples do not change. A CPU pads values to whole vectors on top of this: a
    sixth more for Phi-3's heads of 96 with AVX-512."""
    rollout_batch: Annotated[int, Incidental] = Field(256, gt=0)
    """The most responses that are decoded at once."""
    prefill_tokens: Annotated[int, Incidental] = Field(1024, gt=0)
    """The most tokens in one forward of the sampler."""
    cuda_graphs: Annotated[bool, Incidental] = True
    """Record decode steps and replay them, on a GPU as CUDA graphs. The samples do not change."""
