"""What the attention kernels need to know of a layer."""

from dataclasses import dataclass

from qarl.errors import QarlError
from qarl.quant.formats import BF16, Format

NO_WINDOW = 2**31 - 1
"""More tokens than any sequence has, since positions are int32."""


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

    def __post_init__(self) -> None:
        if self.window is not None and not 1 <= self.window <= NO_WINDOW:
            raise QarlError(f"a sliding window must hold from 1 to {NO_WINDOW} tokens, not {self.window}.")
        if self.rotary_dim is not None and self.rotary_dim not in range(0, self.head_dim + 1, 2):
            raise QarlError(f"RoPE turns an even number of a head's {self.head_dim} channels, not {self.rotary_dim}.")

    @property
    def most_keys(self) -> int:
        """The window as a number."""
        return NO_WINDOW if self.window is None else self.window

    @property
    def rotated_size(self) -> int:
        """The width of the RoPE table, which holds cosines and then sines."""
        return self.head_dim if self.rotary_dim is None else self.rotary_dim

    @property
    def qkv_sizes(self) -> list[int]:
        """How many values of a token's row are queries, keys and values."""
        kv_size = self.num_kv_heads * self.head_dim
        return [self.num_heads * self.head_dim, kv_size, kv_size]
