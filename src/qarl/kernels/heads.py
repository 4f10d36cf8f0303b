"""What the attention kernels need to know of a layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionHeads:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """What the scores are multiplied by before the softmax."""

    @property
    def qkv_sizes(self) -> list[int]:
        """How many values of a token's row are queries, keys and values."""
        kv_size = self.num_kv_heads * self.head_dim
        return [self.num_heads * self.head_dim, kv_size, kv_size]
