"""Evening out the keys' channels, so that a few large ones do not take the whole range of the int8 cache.

Qwen's keys have such channels, from large `k_norm` weights or a large bias. Each channel of a key is divided by a
power of two, and the same channel of its queries is multiplied by it. That changes no score until the key is rounded.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from qarl.kernels.heads import AttentionHeads

_NUM_PROBES = 32
_SMALLEST_FACTOR = 1.0
_LARGEST_FACTOR = 2.0**12
_EXPONENT_BITS = 0x7F800000


@functools.lru_cache(maxsize=2)
def probes(hidden_size: int, device: torch.device) -> Tensor:
    """Fixed rows of random signs, which stand in for tokens. So the factors depend on the weights, and on no batch."""
    # NumPy promises that this generator's numbers never change.
    bits = np.random.RandomState(0).randint(2, size=(_NUM_PROBES, hidden_size))
    return torch.tensor(2 * bits - 1, dtype=torch.float32, device=device)


def balancing_multipliers(probed_qkv: Tensor, heads: AttentionHeads) -> Tensor:
    """What to multiply each token's queries, keys and values by, from those of the probes. Nothing here is a sum."""
    _, keys, _ = probed_qkv.float().split(heads.qkv_sizes, dim=1)
    channel_sizes = keys.unflatten(1, (heads.num_kv_heads, heads.head_dim)).abs().amax(dim=0)
    # RoPE mixes each channel of the rotated part's first half with one of its second, so such a pair shares a factor.
    half = heads.rotated_size // 2
    first, second, unturned = channel_sizes.tensor_split([half, 2 * half], dim=1)
    pair_sizes = torch.maximum(first, second)
    sizes = torch.cat([pair_sizes, pair_sizes, unturned], dim=1)
    typical_size = sizes.median(dim=1, keepdim=True).values
    ratios = (sizes / typical_size).nan_to_num(1.0).clamp(_SMALLEST_FACTOR, _LARGEST_FACTOR)

    key_factors = _nearest_power_of_two(ratios)
    query_factors = key_factors.repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=0)
    multipliers = torch.cat([query_factors, 1 / key_factors, torch.ones_like(key_factors)])
    return multipliers.flatten().bfloat16()


def _nearest_power_of_two(x: Tensor) -> Tensor:
    bits = (x * math.sqrt(2)).view(torch.int32)
    return (bits & _EXPONENT_BITS).view(torch.float32)
