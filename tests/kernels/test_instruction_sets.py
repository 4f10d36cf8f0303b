"""Which instruction set a CPU gets, and that those with VNNI alone change no bit."""

import platform
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from backends import make, same_bits

from qarl.errors import QarlError
from qarl.kernels.cpu import native
from qarl.kernels.cpu.gradients import CpuGradients
from qarl.quant.formats import SCHEMES

HASWELL = {"avx2", "fma"}
SKYLAKE_XEON = HASWELL | {"avx512bw", "avx512dq", "avx512vl"}
ICE_LAKE = SKYLAKE_XEON | {"avx512vnni"}
CPUS = {
    "sandy-bridge": (set(), ["portable"]),
    "haswell": (HASWELL, ["avx2", "portable"]),
    "skylake-xeon": (SKYLAKE_XEON, ["avx2", "portable"]),
    "ice-lake": (ICE_LAKE, ["avx512vnni", "avx2", "portable"]),
    "alder-lake": (HASWELL | {"avxvnni"}, ["avxvnni", "avx2", "portable"]),
    "zen-4": (ICE_LAKE | {"avx512bf16"}, ["avx512", "avx512vnni", "avx2", "portable"]),
    "zen-5": (ICE_LAKE | {"avx512bf16", "avxvnni"}, ["avx512", "avx512vnni", "avxvnni", "avx2", "portable"]),
    "vector-registers-switched-off": ({"avxvnni"}, ["portable"]),
    "graviton-2": ({"dotprod"}, ["neon", "portable"]),
}


@pytest.mark.parametrize(("features", "expected"), CPUS.values(), ids=CPUS)
def test_a_cpu_gets_the_fastest_set_whose_features_it_has(monkeypatch, features, expected):
    monkeypatch.delenv("QARL_ISA", raising=False)
    monkeypatch.setattr(native, "cpu_features", lambda: features)
    assert native.instruction_sets() == expected
    assert native.chosen_instruction_set() == expected[0]


def test_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("QARL_ISA", "avxvnni")
    monkeypatch.setattr(native, "cpu_features", lambda: ICE_LAKE)
    with pytest.raises(QarlError, match="choose avx512vnni or avx2 or portable"):
        native.chosen_instruction_set()


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it reads Linux's x86 flags")
def test_the_features_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    assert native.cpu_features() == flags & (ICE_LAKE | {"avx512bf16", "avxvnni"})


@pytest.mark.parametrize("name", SCHEMES)
def test_vnni_without_bf16_gives_the_bits_of_avx2(kernels, name):
    if not kernels.instruction_set.endswith("vnni"):
        pytest.skip("only these sets promise it")
    torch.manual_seed(0)
    scheme = replace(SCHEMES[name], group=128) if SCHEMES[name].grouped else SCHEMES[name]
    x, norm, weight = torch.randn(23, 384), torch.randn(384), torch.randn(70, 384)
    results = []
    for each in (kernels, make("avx2")):
        packed = each.pack(each.quantize(weight, scheme))
        logits = each.gemm(each.rms_norm(x, norm, 1e-6), packed, dtype=torch.float32)
        entropy = each.score(logits, 20.0, torch.arange(23)).entropy
        results.append(torch.cat([logits.flatten(), entropy]))
    assert same_bits(*results)


@pytest.mark.parametrize("has_amx", [False, True])
def test_amx_keeps_torchs_products_also_on_the_oldest_torch(monkeypatch, has_amx):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)  # It came with torch 2.11.
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    avx512 = SimpleNamespace(has_pair_dot=lambda: True)
    assert CpuGradients(avx512, torch.bfloat16, "auto").in_integers != has_amx
