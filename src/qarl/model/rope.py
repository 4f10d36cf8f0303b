"""The one table of rotation angles that every forward gathers from."""

import functools
import math

import torch
from torch import Tensor

from qarl.model.config import ModelConfig


@functools.lru_cache(maxsize=1)
def rope_table(config: ModelConfig, device: torch.device) -> Tensor:
    """fp32 [positions, head size]: cosines, then sines."""
    size, rope = config.heads.size, config.rope
    frequencies = rope["rope_theta"] ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)
    # How much of each frequency is kept from scaling: none when it is linear, and the high ones in Llama 3.
    kept = torch.zeros_like(frequencies)
    if "low_freq_factor" in rope:
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    frequencies = frequencies * (kept + (1 - kept) / rope.get("factor", 1.0))
    angles = torch.outer(torch.arange(config.positions, dtype=torch.float64), frequencies)
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1).to(device)
