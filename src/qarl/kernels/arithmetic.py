"""The reference kernels' sums and elementary functions, whose bits do not depend on a tensor's other rows."""

import torch
from torch import Tensor

_LN2 = 0.6931471805599453


def tree_sum(x: Tensor, dim: int) -> Tensor:
    """Add the two halves until one value is left: a tree that depends only on the length."""
    x = x.movedim(dim, 0)
    while len(x) > 1:
        half = len(x) // 2
        pairs = x[:half] + x[half : 2 * half]
        x = torch.cat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x[0]


def exp(x: Tensor) -> Tensor:
    """e^x = 2^n e^r, with a Taylor polynomial for r. Exactly 0 below -87."""
    bounded = x.clamp(-87, 87).double()
    n = (bounded / _LN2).round()
    r = bounded - n * _LN2
    series = torch.ones_like(r)
    for power in range(8, 0, -1):
        series = 1 + series * r / power
    two_to_the_n = ((n.int() + 127) << 23).view(torch.float32)
    return torch.where(x < -87, 0.0, series.float() * two_to_the_n)


def log(x: Tensor) -> Tensor:
    """ln(2^n m) = n ln 2 + 2 atanh((m - 1) / (m + 1))."""
    mantissa, n = torch.frexp(x.double())
    z = (mantissa - 1) / (mantissa + 1)
    series = torch.zeros_like(z)
    for power in range(25, 0, -2):
        series = 1 / power + series * z * z
    return (n.double() * _LN2 + 2 * z * series).float()


def sqrt(x: Tensor) -> Tensor:
    """The square root of an fp32 value, taken in fp64, rounds back to the same fp32 whatever its last bit."""
    return x.double().sqrt().float()
