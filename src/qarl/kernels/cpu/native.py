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


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""
    return importlib.import_module("qarl.kernels._portable").instruction_sets()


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
