"""Smoothing, as in SmoothQuant: moving the size of a few large input channels into the weights.

All of a token's activations share one scale, so one large channel leaves the others with few codes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.quant.formats import Scheme

# A channel's factor is the size of its inputs over that of its weights, to one of these powers. 0 changes nothing.
_STRENGTHS = (0.0, 0.4, 0.5, 0.6, 0.7)
_LARGEST_EXPONENT = 8


def smoothing_factors(
    weight: Tensor, inputs: Tensor, held_out: Tensor, scheme: Scheme, ties: Tensor, allowed: Tensor | None = None
) -> Tensor:
    """A power of two for each input channel. All are 1 unless that lowers the error on the `held_out` inputs.

    Channels with the same number in `ties` get the same factor. `allowed` is from `exact_exponents`.
    """
    if not len(held_out):
        return torch.ones_like(weight[0])
    # Each token has a scale of its own, so only a channel's size within its token matters.
    normalized = F.normalize(inputs.float(), dim=1)
    # The fourth power lets the tokens in which a channel is large count most.
    input_sizes = normalized.square().square().mean(dim=0) ** 0.25
    weight_sizes = weight.square().mean(dim=0).sqrt()
    imbalance = _relative_log(input_sizes, ties) - _relative_log(weight_sizes, ties)

    candidates = []
    for strength in _STRENGTHS:
        exponents = (strength * imbalance).round().clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        if allowed is not None:
            exponents = _nearest_allowed(exponents, allowed)
        candidates.append(torch.exp2(exponents))
    return min(candidates, key=lambda factors: _rounding_error(weight * factors, held_out / factors, scheme))


def exact_exponents(weight: Tensor, offset: float) -> Tensor:
    """bool [exponents, channels]: the factors that a norm which multiplies by `offset + weight` can take exactly.

    Its new weight, `(offset + weight) / factor - offset`, must be a bf16 number, since exports store that. This holds
    for a large weight that is made smaller, which is the case that matters. It must hold for the weight's neighbours
    on the grid too, or training's updates would be rounded away.
    """
    factors = torch.exp2(_all_exponents(weight.device))
    shifts = offset / factors - offset
    weight = weight.bfloat16()
    is_exact = torch.ones(len(factors), len(weight), dtype=torch.bool, device=weight.device)
    for towards in (weight - torch.inf, weight, weight + torch.inf):
        value = torch.nextafter(weight, towards).double()
        stored = (value / factors + shifts).bfloat16()
        is_exact &= (stored.double() - shifts) * factors == value
    return is_exact


def _all_exponents(device: torch.device) -> Tensor:
    return torch.arange(-_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1, dtype=torch.float32, device=device)[:, None]


def _nearest_allowed(exponents: Tensor, allowed: Tensor) -> Tensor:
    choices = _all_exponents(exponents.device)
    distances = torch.where(allowed, (choices - exponents).abs(), torch.inf)
    return choices[distances.argmin(dim=0), 0]


def _relative_log(sizes: Tensor, ties: Tensor) -> Tensor:
    """log2 of each size over the median. Tied channels take their largest, and one that is always 0 counts as usual."""
    largest = torch.zeros_like(sizes).scatter_reduce(0, ties, sizes, "amax")[ties]
    return (largest / largest.median()).log2().nan_to_num(nan=0, posinf=0, neginf=0)


def _rounding_error(weight: Tensor, inputs: Tensor, scheme: Scheme) -> float:
    """How much noise rounding adds to `inputs @ weight.T`, taking each value's error as uniform within its step."""
    group = scheme.group or weight.shape[1]
    weight_steps = weight.abs().unflatten(1, (-1, group)).amax(dim=2) / scheme.weights.highest
    column_noise = weight_steps.square().sum(dim=0).repeat_interleave(group)
    from_weights = inputs.square() @ column_noise

    input_steps = inputs.abs().amax(dim=1) / scheme.activations.highest
    from_inputs = input_steps.square() * weight.square().sum()
    # A mean of logs, since a text's first token has huge activations and would otherwise decide alone.
    return (from_weights + from_inputs).log().mean().item()
