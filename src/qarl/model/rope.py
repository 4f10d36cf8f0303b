"""Rotary position embeddings: their spec, and the table of angles that every forward gathers from."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# The table is computed in float64, this many positions at a time, so that little is held besides the result.
_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class RopeSpec:
    """The fields from `rope_theta` on have the names of config.json's `rope_parameters`."""

    rotary_dim: int
    """How many of a head's first channels are rotated. It is 0 in a layer without RoPE."""
    max_positions: int
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    """How much longer the context is than in pretraining."""
    original_max_position_embeddings: float = 0.0
    attention_factor: float = 1.0
    """What the rotated channels of queries and keys are multiplied by."""
    # Llama 3:
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    # YaRN:
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    # LongRoPE:
    short_factor: tuple[float, ...] = ()


# A model has at most two tables, and a process may hold a second model as its teacher.
@functools.lru_cache(maxsize=4)
def rope_table(rope: RopeSpec, device: torch.device) -> Tensor:
    """fp32 [positions, rotary_dim]: cosines, then sines. All layers and all versions of the weights share it."""
    frequencies = _unscaled_frequencies(rope) * frequency_multipliers(rope)
    table = torch.empty(rope.max_positions, rope.rotary_dim, dtype=torch.float32)
    positions = torch.arange(rope.max_positions, dtype=torch.float64)
    for start in range(0, rope.max_positions, _POSITIONS_AT_ONCE):
        rows = slice(start, start + _POSITIONS_AT_ONCE)
        angles = torch.outer(positions[rows], frequencies)
        table[rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.attention_factor
    return table.to(device)


def frequency_multipliers(rope: RopeSpec) -> Tensor:
    """float64 [rotary_dim / 2]: what the scaling multiplies each frequency by."""
    if rope.rope_type == "longrope":
        return 1 / torch.tensor(rope.short_factor, dtype=torch.float64)
    spared = _SPARED_SHARE[rope.rope_type](rope)
    return spared + (1 - spared) / rope.factor


def _unscaled_frequencies(rope: RopeSpec) -> Tensor:
    exponents = -torch.arange(0, rope.rotary_dim, 2, dtype=torch.float64) / rope.rotary_dim
    return rope.rope_theta**exponents


def _spare_none(rope: RopeSpec) -> Tensor:
    return torch.zeros(rope.rotary_dim // 2, dtype=torch.float64)


def _spare_as_llama3(rope: RopeSpec) -> Tensor:
    """The ramp is linear in how often a pair of channels turns within the original context."""
    turns = rope.original_max_position_embeddings * _unscaled_frequencies(rope) / (2 * math.pi)
    return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)


def _spare_as_yarn(rope: RopeSpec) -> Tensor:
    """The ramp is linear in the pair's index, from the pair that turns `beta_fast` times to that of `beta_slow`."""

    def pair_that_turns(turns: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns
        return rope.rotary_dim / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.rotary_dim - 1)
    ramp_length = (last - first) or 0.001
    pairs = torch.arange(rope.rotary_dim // 2, dtype=torch.float64)
    return 1 - ((pairs - first) / ramp_length).clamp(0, 1)


# How far each frequency is spared from being divided by `factor`, from 0 to 1. It is the high ones that are spared.
_SPARED_SHARE: dict[str, Callable[[RopeSpec], Tensor]] = {
    "default": _spare_none,
    "linear": _spare_none,
    "llama3": _spare_as_llama3,
    "yarn": _spare_as_yarn,
}
