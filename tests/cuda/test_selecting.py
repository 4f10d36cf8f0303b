"""Which kernels each machine gets. The GPUs here are pretended, and nothing runs on them."""

import importlib.util
import io
import json
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch

import qarl
from qarl import cli
from qarl.cli import doctor
from qarl.errors import QarlError
from qarl.evaluate import scheme_costs
from qarl.kernels import select
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.reference import ReferenceKernels
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.footprint import model_bytes
from qarl.model.plan import make_plan
from qarl.model.weights import Weights
from qarl.quant.formats import SCHEMES
from qarl.quant.settings import QuantSettings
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


@pytest.fixture
def weightless_8b(tiny_model, tmp_path):
    """Qwen3-8B's config and a tokenizer. Reading a weight would be another error."""
    folder = shutil.copytree(tiny_model(), tmp_path / "8b", ignore=shutil.ignore_patterns("*.safetensors"))
    configs = json.loads((Path(__file__).parents[2] / "benchmarks/paper_models.json").read_text())
    (folder / "config.json").write_text(json.dumps(configs["Qwen/Qwen3-8B-Base"]))
    return str(folder)


def run_command(*words):
    def run(model, tiny):
        out = ["--out", f"{model}-run"] if words[0] == "train" else []
        with redirect_stderr(io.StringIO()) as errors:
            assert cli.main([{"MODEL": model, "TINY": tiny}.get(word, word) for word in words] + out) != 0
        raise QarlError(errors.getvalue())

    return run


# Its layers have 6.95e9 weights, and its embedding and head 0.62e9 each.
LOADERS = {
    "load": (lambda model, _: qarl.load(model, device="cuda"), "this model needs at least 8.79 GiB"),
    "Learner": (lambda model, _: qarl.Learner(model, device="cuda"), "training this model needs at least 131 GiB"),
    "eval": (run_command("eval", "MODEL", "--data", "arithmetic", "--device", "cuda"), "at least 8.79 GiB"),
    "eval --against": (
        run_command("eval", "TINY", "--against", "MODEL", "--data", "arithmetic", "--device", "cuda"),
        "at least 8.79 GiB",
    ),
    "mismatch": (run_command("mismatch", "MODEL", "--scheme", "w8a8", "--device", "cuda"), "at least 24 GiB"),
    "train": (run_command("train", "--model", "MODEL", "--data", "arithmetic", "--device", "cuda"), "8.0 GiB is avail"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_card_that_is_too_old_or_too_small_is_refused_before_a_weight_is_read(
    tiny_model, weightless_8b, machine, name
):
    load, too_small = LOADERS[name]
    tiny = str(tiny_model())
    for capability, message in [((7, 5), "Use an Ampere GPU"), ((9, 0), too_small)]:
        machine(capability, free=8 * 2**30)
        with pytest.raises(QarlError, match=message):
            load(weightless_8b, tiny)


@pytest.mark.parametrize(("family", "scheme"), [("qwen2", "w4a16"), ("llama", "w8a8"), ("qwen3_moe", "bf16")])
def test_a_card_is_refused_only_for_memory_that_the_weights_really_take(tiny_model, family, scheme):
    folder = ModelFolder(tiny_model(family))
    plan = make_plan(folder.config, QuantSettings(scheme=scheme))
    weights = Weights.quantize(folder.config, plan, ReferenceKernels(), folder)
    tensors = [weights.embedding]
    for linear in weights.linears.values():
        tensors += [part for part in (linear.weight.codes, linear.weight.scales) if part is not None]
    held = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
    assert 0.95 * held < model_bytes(folder.config, plan) <= held


def test_a_card_that_holds_4_bits_but_not_the_model_that_calibrates_them_is_told_so(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setenv("QARL_CACHE", str(tmp_path))
    config = ModelFolder(tiny_model()).config
    just_enough = model_bytes(config, make_plan(config, QuantSettings(scheme="w4a16")))
    monkeypatch.setattr(CpuKernels, "free_memory", lambda _: just_enough)
    with pytest.raises(QarlError, match=r"calibrating this model .* Use --calibration none"):
        qarl.load(tiny_model(), "w4a16", device="cpu")
    qarl.load(tiny_model(), "w4a16", device="cpu", calibration="none")


def test_a_run_folder_does_not_pass_its_device_on(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "qarl.sample.policy_settings.stored_settings", lambda path: {"device": "cuda", "group_size": 32}
    )
    assert inherited(tmp_path, ["device", "group_size"], {}) == {"group_size": 32}
