"""The machine's measured peak, and how near to it each scheme's GEMMs run on the model's own activations."""

import os
import subprocess
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import qarl
from benchmarks import workloads
from benchmarks.peers import common
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.protocol import PackedWeight
from qarl.quant.formats import INT8, SCHEMES

ROUNDS = 15


def measure_peaks(instruction_set: str) -> list[float]:
    """Float and int8 GOP/s, with every core busy."""
    program = common.ROOT / "build" / "peak"
    flags = ["-std=c++20", "-O3", "-march=native", "-Icsrc", f'-DQARL_SIMD="simd/{instruction_set}.h"']
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "benchmarks/peak.cpp", "-o", program], check=True)
    cores = [subprocess.Popen([program], stdout=subprocess.PIPE, text=True) for _ in range(common.CORES)]
    return [sum(column) for column in zip(*(map(float, core.communicate()[0].split()) for core in cores), strict=True)]


def decode_step_products() -> list[tuple[Tensor, tuple[int, ...]]]:
    """The input and the weight's shape of each layer's GEMM, in one decode step of the usual rollout.

    The model is calibrated. That makes activation codes larger, which the speed of int8 on AVX2 depends on.
    """
    policy = qarl.load(workloads.MODEL, scheme="w8a8", device="cpu", cuda_graphs=False)
    work = workloads.rollout()
    last_inputs = {}
    gemm = CpuKernels.gemm

    def noting_gemm(kernels: CpuKernels, x: Tensor, weight: PackedWeight, *args: Any, **keywords: Any) -> Tensor:
        if weight.scheme.weights is INT8:
            last_inputs[id(weight)] = (x, weight.shape)
        return gemm(kernels, x, weight, *args, **keywords)

    with mock.patch.object(CpuKernels, "gemm", noting_gemm):
        policy.generate(work.prompts, work.samples, 8, workloads.TEMPERATURE, ignore_eos=True)
    return list(last_inputs.values())


def main() -> None:
    kernels = CpuKernels()
    products = decode_step_products()
    operations = sum(2 * len(x) * n * k for x, (n, k) in products)
    floats, integers = measure_peaks(kernels.instruction_set)
    print(f"peak on {kernels.instruction_set}: float {floats:.0f} GOP/s, int8 {integers:.0f} GOP/s")
    torch.manual_seed(0)
    for name, scheme in SCHEMES.items():
        scheme = replace(scheme, group=64) if scheme.grouped else scheme
        weights = [kernels.pack(kernels.quantize(torch.rand(shape) - 0.5, scheme)) for _, shape in products]
        rate = 0.0
        for _ in range(ROUNDS):
            started = time.perf_counter()
            for (x, _), weight in zip(products, weights, strict=True):
                kernels.gemm(x, weight)
            rate = max(rate, operations / (time.perf_counter() - started) / 1e9)
        print(f"{name}, 64 rows: {rate:.0f} GOP/s, {rate / (integers if scheme.activations is INT8 else floats):.0%}")


if __name__ == "__main__":
    main()
