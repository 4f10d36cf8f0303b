"""The CPU backend on a build that this machine cannot run: NEON under qemu-user, and x86's sets through SIMDe."""

import ctypes
import functools
import struct
import subprocess
from pathlib import Path
from unittest import mock

import torch

from qarl.kernels.cpu import native
from qarl.kernels.cpu.backend import CpuKernels

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SANITIZED = ["g++", "-O1", "-fsanitize=address"]
# The compiler's command, and what runs its result.
BUILDS = {
    "neon": (["aarch64-linux-gnu-g++", "-O2", "-static", "-march=armv8.2-a+dotprod"], ["qemu-aarch64", "-cpu", "max"]),
    "avx512": ([*SANITIZED, "-include", HERE / "avx512_intrinsics.h"], []),
    "avx512vnni": ([*SANITIZED, "-include", HERE / "avx512_intrinsics.h"], []),
    "avxvnni": ([*SANITIZED, "-mavx2", "-mfma", "-include", HERE / "avxvnni_intrinsics.h"], []),
    "avx2": ([*SANITIZED, "-mavx2", "-mfma"], []),
}
# As in CMakeLists.txt, these sets compile only the products, and take the other kernels from their base.
BASES = {"avx512vnni": "avx2", "avxvnni": "avx2"}
PRODUCTS = ("attention", "delta_scan", "gemm", "pack")
FLAGS = ["-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", "-I", ROOT / "csrc"]


class Pointer(int):
    """An address that remembers how large its tensor is."""

    def __new__(cls, tensor):
        self = super().__new__(cls, torch._C.TensorBase.data_ptr(tensor))
        self.size = tensor.nbytes
        return self


class RemoteModule:
    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for index, entry in enumerate(self._process.stdout.readline().decode().split()):
            name, kinds = entry.split(":")
            setattr(self, name, functools.partial(self._call, index, kinds))

    def _call(self, index, kinds, *args):
        request, reply = self._process.stdin, self._process.stdout
        request.write(struct.pack("d", index))
        for kind, arg in zip(kinds, args, strict=True):
            if kind == "n":
                request.write(struct.pack("d", arg))
            else:
                request.write(
                    struct.pack("d", arg.size) + ctypes.string_at(arg, arg.size) if arg else struct.pack("d", -1)
                )
        request.flush()
        [result] = struct.unpack("d", reply.read(8))
        for kind, arg in zip(kinds, args, strict=True):
            if kind == "b" and arg:
                ctypes.memmove(arg, reply.read(arg.size), arg.size)
        return int(result)


def compiled(source, name):
    """The source's object file for an instruction set. It is built again if any header or source is newer."""
    target = ROOT / "build" / "emulated" / name / f"{source.stem}.o"
    inputs = [source, Path(__file__), *HERE.glob("*.h"), *ROOT.glob("csrc/**/*.h")]
    if not target.exists() or target.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler, _ = BUILDS[name]
        subprocess.run([*compiler, *FLAGS, f'-DQARL_SIMD="simd/{name}.h"', "-c", source, "-o", target], check=True)
    return target


@functools.cache
def emulated_kernels(name):
    objects = []
    for source in [HERE / "server.cpp", *ROOT.glob("csrc/*.cpp")]:
        if source.name != "bindings.cpp":
            objects.append(compiled(source, name if source.name.startswith(PRODUCTS) else BASES.get(name, name)))
    compiler, runner = BUILDS[name]
    program = ROOT / "build" / "emulated" / name / "server"
    subprocess.run([*compiler, *objects, "-o", program], check=True)
    torch.Tensor.data_ptr = lambda tensor: Pointer(tensor)
    with mock.patch.object(native, "load", return_value=RemoteModule([*runner, program])):
        kernels = CpuKernels(name)
    kernels.recorder = lambda: None  # Recording is the Python module's work, and the server has none.
    return kernels
