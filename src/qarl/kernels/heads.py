"""What the attention kernels need to know of a layer."""

from dataclasses import dataclass

from qarl.quant.formats import BF16, Format


@dataclass(frozen=True)
class AttentionHeads:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """What the scores are multiplied by before the softmax."""
    cache_format: Format = BF16
    """What keys and values are rounded to: BF16, or INT8 with a scale for each token and head."""
    window: int | None = None
    """A token sees itself and the `window - 1` before it. With None, it sees every token before it."""
    rotary_dim: int | None = None
    """How many of a head's first channels RoPE turns, as two halves. None is all of them, and 0 is none."""

    @property
    def rotated_size(self) -> int:
        """The width of the RoPE table, which holds cosines and then sines."""
        return self.head_dim if self.rotary_dim is None else self.rotary_dim

    @property
    def qkv_sizes(self) -> list[int]:
        """How many values of a token's row are queries, keys and values."""
        kv_size = self.num_kv_heads * self.head_dim
        return [self.num_heads * self.head_dim, kv_size, kv_size]
