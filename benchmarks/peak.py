"""The machine's measured peak, and how near to it each scheme's GEMMs run on the model's own shapes."""

import os
import subprocess
import time
from dataclasses import replace

import torch

from benchmarks.peers import common
from qarl.kernels.cpu.backend import CpuKernels
from qarl.quant.formats import INT8, SCHEMES

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30


def measure_peaks(instruction_set: str) -> list[float]:
    """Float and int8 GOP/s, with every core busy."""
    program = common.ROOT / "build" / "peak"
    flags = ["-std=c++20", "-O3", "-march=native", "-Icsrc", f'-DQARL_SIMD="simd/{instruction_set}.h"']
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "benchmarks/peak.cpp", "-o", program], check=True)
    cores = [subprocess.Popen([program], stdout=subprocess.PIPE, text=True) for _ in range(common.CORES)]
    return [sum(column) for column in zip(*(map(float, core.communicate()[0].split()) for core in cores), strict=True)]


def main() -> None:
    kernels = CpuKernels()
    floats, integers = measure_peaks(kernels.instruction_set)
    print(f"peak on {kernels.instruction_set}: float {floats:.0f} GOP/s, int8 {integers:.0f} GOP/s")
    torch.manual_seed(0)
    # Activations have heavy tails, which the speed of int8 on AVX2 depends on.
    inputs = {k: (torch.randn(64, k) * (0.8 * torch.randn(64, k)).exp()).bfloat16() for _, k in SHAPES}
    operations = sum(2 * 64 * n * k for n, k in SHAPES)
    for name, scheme in SCHEMES.items():
        scheme = replace(scheme, group=64) if scheme.grouped else scheme
        weights = [kernels.pack(kernels.quantize(torch.rand(shape) - 0.5, scheme)) for shape in SHAPES]
        rate = 0.0
        for _ in range(15):
            started = time.perf_counter()
            for weight in weights:
                kernels.gemm(inputs[weight.shape[1]], weight)
            rate = max(rate, operations / (time.perf_counter() - started) / 1e9)
        print(f"{name}, 64 rows: {rate:.0f} GOP/s, {rate / (integers if scheme.activations is INT8 else floats):.0%}")


if __name__ == "__main__":
    main()
