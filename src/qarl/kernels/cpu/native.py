"""Choosing and loading the build of the C++ kernels that this CPU can run."""

import ctypes
import importlib
import os
from types import ModuleType

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.quant.formats import BF16, FP8, INT4, INT8

# As in csrc/kernels.h.
FORMATS = {BF16: 0, INT8: 1, INT4: 2, FP8: 3}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}

_AVX2 = {"avx2", "fma"}
_AVX512_VNNI = _AVX2 | {"avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
# The features that each instruction set needs, fastest set first.
_NEEDS: dict[str, set[str]] = {
    "avx512": _AVX512_VNNI | {"avx512bf16"},
    "avx512vnni": _AVX512_VNNI,
    "avxvnni": _AVX2 | {"avxvnni"},
    "avx2": _AVX2,
    "neon": {"dotprod"},
    "portable": set(),
}


def cpu_features() -> set[str]:
    has = importlib.import_module("qarl.kernels._portable").cpu_features()
    return {feature for feature in has if has[feature]}


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""
    features = cpu_features()
    return [name for name, needs in _NEEDS.items() if needs <= features]


def chosen_instruction_set() -> str:
    available = instruction_sets()
    name = os.environ.get("QARL_ISA") or available[0]
    if name not in available:
        raise QarlError(f"QARL_ISA is {name}, which this CPU cannot run. Unset it, or choose {' or '.join(available)}.")
    return name


def load(instruction_set: str) -> ModuleType:
    module = importlib.import_module(f"qarl.kernels._{instruction_set}")
    # A symbol is looked up in a library's dependencies too, and torch's extension depends on its core.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    module.use_threads(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    module.keep_freed_memory()
    return module


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """Where a tensor's values lie. The kernels trust this, so it is checked here."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(
            f"a kernel needs a contiguous {dtype} tensor, not {tensor.dtype} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()
