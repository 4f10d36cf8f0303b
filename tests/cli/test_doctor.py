import json

import pytest
import torch

from qarl import cli
from qarl.cli import doctor
from qarl.kernels.cpu.backend import CpuKernels
from qarl.quant.formats import INT8, SCHEMES


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("QARL_KERNELS", "cpu")


@pytest.fixture
def one_scheme(monkeypatch):
    monkeypatch.setattr(doctor, "SCHEMES", ["w8a8"])


def report(capsys, status):
    assert cli.main(["doctor", "--json"]) == status
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_sound_kernels_pass_every_scheme(capsys):
    facts = report(capsys, 0)
    assert (facts["kernels"], facts["threads"], facts["ok"]) == ("cpu", torch.get_num_threads(), True)
    assert facts["instruction_set"] == CpuKernels().instruction_set and "torch" in facts["versions"]
    assert {name: (check["status"], check["mismatch"]) for name, check in facts["schemes"].items()} == dict.fromkeys(
        SCHEMES, ("ok", 0)
    )


def test_the_text_names_the_kernels_that_the_environment_chose(one_scheme, monkeypatch, capsys):
    monkeypatch.setenv("QARL_KERNELS", "reference")
    assert cli.main(["doctor"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["kernels", "reference"] in lines and any(line[:2] == ["w8a8", "0"] for line in lines)


@pytest.mark.parametrize(
    ("kernel", "spoil", "reason"),
    [
        ("rms_norm", lambda result: result * (1 + len(result) % 3 / 128), "differs from the sampler"),
        ("gemm", lambda result: result * 1.001, "GEMM is inaccurate"),
        ("attention", lambda result: result.roll(64, 1), "model is inaccurate"),
        ("swiglu", lambda result: result * torch.nan, "differs from the sampler"),
        ("swiglu", lambda result: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_fails_with_its_kind_of_fault(one_scheme, monkeypatch, capsys, kernel, spoil, reason):
    honest = getattr(CpuKernels, kernel)
    monkeypatch.setattr(CpuKernels, kernel, lambda *args, **keywords: spoil(honest(*args, **keywords)))
    facts = report(capsys, 1)
    assert not facts["ok"] and reason in facts["schemes"]["w8a8"]["reason"]


def test_a_fault_of_the_int8_cache_alone_fails_the_doctor(one_scheme, monkeypatch, capsys):
    honest = CpuKernels.attention

    def attention(self, qkv, rope, batch, cache, heads):
        result = honest(self, qkv, rope, batch, cache, heads)
        return result.roll(64, 1) if heads.cache_format is INT8 else result

    monkeypatch.setattr(CpuKernels, "attention", attention)
    facts = report(capsys, 1)
    assert facts["schemes"]["w8a8"]["status"] == "ok"
    assert "model is inaccurate" in facts["kv_cache"]["int8"]["reason"]
