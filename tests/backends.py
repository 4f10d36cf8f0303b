"""The backends that the kernel suite runs on: what QARL_EMULATE or QARL_KERNELS names, or all that run here."""

import os
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from emulation.remote import emulated_kernels

from qarl.kernels.cpu import native
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.reference import ReferenceKernels
from qarl.kernels.select import select_kernels
from qarl.quant.formats import SCALE_RULES, SCHEMES

EMULATED = os.environ.get("QARL_EMULATE", "").split()
NAMES = EMULATED or os.environ.get("QARL_KERNELS", "").split() or ["reference", *native.instruction_sets()]
# Triton's interpreter takes milliseconds for each token. Elsewhere, this mark does nothing.
slow_if_interpreted = pytest.mark.slow if NAMES == ["triton"] else pytest.mark.skipif(False, reason="")


def make(name):
    if EMULATED:
        return emulated_kernels(name)
    if "QARL_KERNELS" in os.environ:
        return select_kernels()
    return ReferenceKernels() if name == "reference" else CpuKernels(name)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def same_bits(a, b):
    """Stricter than torch.equal: it tells 0 from -0, and holds NaN equal to itself."""
    a, b = a.detach().cpu().contiguous(), b.detach().cpu().contiguous()
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def scheme_of(name, group):
    scheme = SCHEMES[name]
    return replace(scheme, group=group, divisors=SCALE_RULES["search"]) if scheme.grouped else scheme


def uneven(*shape):
    """Values of very different sizes, as real activations have."""
    return torch.randn(*shape) * torch.randn(*shape).exp()


def packed(kernels, weight, scheme):
    return kernels.pack(kernels.quantize(weight.to(kernels.device), scheme))
