"""Which kernels each machine gets. The GPUs here are pretended, and nothing runs on them."""

import importlib.util
import json

import pytest
import torch

import qarl
from qarl import cli
from qarl.cli import doctor
from qarl.errors import QarlError
from qarl.evaluate import scheme_costs
from qarl.kernels import select
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.select import select_kernels
from qarl.quant.formats import SCHEMES
from qarl.sample.policy_settings import inherited

if pytest.importorskip("triton", reason="Triton is not installed").knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so no GPU is chosen", allow_module_level=True)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.delenv("QARL_KERNELS", raising=False)
    select._warn_once.cache_clear()

    def pretend(capability=None, cuda="13.0", triton=True, free=2**36):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Card")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free, 2**37))
        if not triton:
            monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    return pretend


def test_a_gpu_is_used_unless_the_cpu_is_asked_for(machine):
    machine((9, 0))
    kernels = select_kernels("auto", SCHEMES.values())
    assert (kernels.name, str(kernels.device), kernels.instruction_set) == ("triton", "cuda:1", "sm_90")
    assert select_kernels("cpu").name == "cpu"


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({}, "finds no NVIDIA GPU"),
        ({"capability": (7, 5)}, "Ampere"),
        ({"capability": (8, 0), "triton": False}, r"qarl-rl[cuda]"),
    ],
)
def test_without_a_usable_gpu_auto_takes_the_cpu_and_cuda_says_why_not(machine, caplog, facts, cause):
    machine(**facts)
    assert select_kernels().name == select_kernels().name == "cpu"
    assert caplog.text.count(cause) == ("capability" in facts)
    with pytest.raises(QarlError, match="--device cpu") as refusal:
        select_kernels("cuda")
    assert cause in str(refusal.value)


def test_a_device_that_the_named_kernels_do_not_use_is_refused(machine, monkeypatch):
    machine((9, 0))
    monkeypatch.setenv("QARL_KERNELS", "reference")
    with pytest.raises(QarlError, match="unset QARL_KERNELS"):
        select_kernels("cuda")


def test_fp8_is_refused_on_a_card_without_it(tiny_model, machine, monkeypatch, capsys):
    model = tiny_model()
    machine((8, 6))
    for settings in ({"scheme": "fp8"}, {"head_scheme": "fp8"}):
        with pytest.raises(QarlError, match="Use w8a8"):
            qarl.load(model, **settings)
    # The stand-in card runs nothing, so the doctor's other checks go to the CPU.
    check = doctor.check_scheme
    monkeypatch.setattr(doctor, "SCHEMES", ["fp8"])
    monkeypatch.setattr(doctor, "check_scheme", lambda on, name, **k: check(on if name == "fp8" else "cpu", name, **k))
    assert cli.main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["schemes"]["fp8"]["status"] == "unsupported"
    machine((8, 9))
    assert select_kernels("cuda", [SCHEMES["fp8"]]).name == "triton"


@pytest.mark.parametrize(
    ("facts", "flags", "measured", "message"),
    [
        ({"capability": (8, 0)}, "", [name for name in SCHEMES if name != "fp8"], "warning: fp8 is left out"),
        ({"capability": (8, 6)}, "--scheme w8a8", ["w8a8"], ""),
        ({"capability": (8, 6)}, "--device cpu", list(SCHEMES), ""),
        ({"capability": (8, 9)}, "", list(SCHEMES), ""),
        ({"capability": (8, 6)}, "--scheme w8a8 fp8", None, "error: the Card has no FP8"),
        ({"capability": (8, 6)}, "--head-scheme fp8", None, "error: the Card has no FP8"),
        ({}, "--device cuda", None, "error: the GPU kernels cannot run"),
    ],
)
def test_mismatch_leaves_out_a_scheme_that_the_card_lacks_unless_it_is_asked_for(
    tiny_model, machine, monkeypatch, capsys, facts, flags, measured, message
):
    model = tiny_model()
    machine(**facts)
    # The pretended card accepts or refuses, and the CPU computes.
    monkeypatch.setattr(scheme_costs, "select_kernels", lambda *wanted: select_kernels(*wanted) and CpuKernels())
    code = cli.main(["mismatch", str(model), "--json", "--max-problems", "1", "--max-new-tokens", "2", *flags.split()])
    out, err = capsys.readouterr()
    assert (None if code else list(json.loads(out)["schemes"])) == measured
    assert message in err and ("left out" in err) == ("left out" in message)


def test_a_run_is_measured_against_the_gpus_memory(tiny_model, machine, tmp_path):
    model = tiny_model()
    machine((9, 0), free=2**28)
    with pytest.raises(QarlError, match=r"0\.2 GiB is available"):
        qarl.train(model=model, data="arithmetic", out=tmp_path, max_new_tokens=4)


def test_a_run_folder_does_not_pass_its_device_on(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "qarl.sample.policy_settings.stored_settings", lambda path: {"device": "cuda", "group_size": 32}
    )
    assert inherited(tmp_path, ["device", "group_size"], {}) == {"group_size": 32}
