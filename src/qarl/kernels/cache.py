"""What every backend's KV cache holds, and the plain layout that the reference and Triton kernels give it."""

import torch
from torch import Tensor

from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import BF16, INT8, Scheme
from qarl.records import PAGE_SIZE

INT8_CACHE = Scheme(INT8, BF16, (INT8.highest,))
"""How the int8 cache rounds one head of one token's key or value: by the weights' formula, with one scale."""

_SCALE_BYTES = 2


def bytes_per_head(heads: AttentionHeads) -> int:
    """The size of one head of one token's key, or of its value."""
    if heads.cache_format is INT8:
        return heads.head_dim + _SCALE_BYTES
    return 2 * heads.head_dim


def new_plain_cache(pages: int, heads: AttentionHeads, device: torch.device) -> Tensor:
    """[slots, key heads and then value heads, head_dim]. An int8 cache is only memory, for `codes_and_scales`."""
    shape = (pages * PAGE_SIZE, 2 * heads.num_kv_heads, bytes_per_head(heads) // 2)
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def codes_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a plain int8 cache: int8 [slots, heads, head_dim], and bf16 [slots, heads, 1].

    All the codes come first, so that each head's stay aligned.
    """
    slots, heads, _ = cache.shape
    memory = cache.view(-1)
    codes = memory[: -slots * heads].view(torch.int8)
    scales = memory[-slots * heads :]
    return codes.view(slots, heads, -1), scales.view(slots, heads, 1)
