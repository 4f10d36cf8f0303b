"""The table of rotation angles that every forward gathers from."""

import functools
import math

import torch
from torch import Tensor

from qarl.model.specs import RopeSpec


@functools.lru_cache(maxsize=2)
def rope_table(rope: RopeSpec, device: torch.device) -> Tensor:
    """fp32 [positions, head_dim]: cosines, then sines. All layers and all versions of the weights share it."""
    exponents = -torch.arange(0, rope.head_dim, 2, dtype=torch.float64) / rope.head_dim
    frequencies = rope.rope_theta**exponents
    unscaled = _unscaled_share(rope, frequencies)
    frequencies = frequencies * (unscaled + (1 - unscaled) / rope.factor)
    positions = torch.arange(rope.max_positions, dtype=torch.float64)
    angles = torch.outer(positions, frequencies)
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1).to(device)


def _unscaled_share(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """How far each frequency is spared from scaling, from 0 to 1. Linear scaling spares none, Llama 3 the high ones."""
    low, high, context = rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings
    if low is None or high is None or context is None:
        return torch.zeros_like(frequencies)
    turns_in_context = context * frequencies / (2 * math.pi)
    return ((turns_in_context - low) / (high - low)).clamp(0, 1)
