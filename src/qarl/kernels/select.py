"""Choosing a backend."""

import functools
import importlib.util
import logging
import os
from collections.abc import Iterable

import torch

from qarl.errors import QarlError
from qarl.kernels.cores import usable_cores
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.protocol import Kernels
from qarl.kernels.reference import ReferenceKernels
from qarl.kernels.settings import BackwardName
from qarl.quant.formats import FP8, Scheme

logger = logging.getLogger(__name__)

_NO_TRITON = "Triton is not installed. Install it: pip install 'qarl-rl[cuda]'"


def select_kernels(device: str = "auto", schemes: Iterable[Scheme] = (), backward: BackwardName = "auto") -> Kernels:
    """The kernels that QARL_KERNELS names, or else the fastest on `device`. Refuses `schemes` that they cannot run."""
    _limit_threads()
    name = os.environ.get("QARL_KERNELS") or _fastest(device)
    if name == "cpu":
        kernels: Kernels = CpuKernels(backward=backward)
    elif name == "reference":
        kernels = ReferenceKernels()
    elif name == "triton":
        kernels = _triton(schemes, backward)
    else:
        raise QarlError(
            f"QARL_KERNELS is {name}, and there are no such kernels. Unset it, or choose cpu, triton or reference."
        )
    if device not in ("auto", kernels.device.type):
        raise QarlError(
            f"--device is {device}, but the {name} kernels run on {kernels.device.type} here. "
            "Leave out --device, or unset QARL_KERNELS and TRITON_INTERPRET."
        )
    return kernels


def _limit_threads() -> None:
    """Threads beyond the process's affinity or its container's quota only wait for each other."""
    if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)


def _fastest(device: str) -> str:
    if device != "auto":
        return "triton" if device == "cuda" else "cpu"
    obstacle = _gpu_obstacle()
    if obstacle and torch.cuda.is_available():
        _warn_once(obstacle)
    return "cpu" if obstacle else "triton"


@functools.cache
def _warn_once(obstacle: str) -> None:
    logger.warning("the GPU is left idle, since %s. --device cpu silences this.", obstacle)


def _gpu_obstacle() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of it"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} has no bf16 tensor cores. Use an Ampere GPU or a later one"
    return None if importlib.util.find_spec("triton") else _NO_TRITON


def _triton(schemes: Iterable[Scheme], backward: BackwardName) -> Kernels:
    if not importlib.util.find_spec("triton"):
        raise QarlError(f"the GPU kernels cannot run: {_gpu_obstacle()}, or use --device cpu.")
    from qarl.kernels.cuda.backend import TritonKernels
    from qarl.kernels.cuda.launch import INTERPRETED

    if INTERPRETED:
        return TritonKernels(torch.device("cpu"), backward)
    if obstacle := _gpu_obstacle():
        raise QarlError(f"the GPU kernels cannot run: {obstacle}, or use --device cpu.")
    if torch.cuda.get_device_capability() < (8, 9) and any(scheme.weights is FP8 for scheme in schemes):
        raise QarlError(
            f"the {torch.cuda.get_device_name()} has no FP8 tensor cores, which came with Ada and Hopper. "
            "Use w8a8 in place of fp8: it has as many bits."
        )
    return TritonKernels(torch.device("cuda", torch.cuda.current_device()), backward)
