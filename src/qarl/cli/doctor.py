"""`qarl doctor`: the device and kernels in use, and a check of each scheme and of the int8 KV cache on them."""

import argparse
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from qarl.cli.flags import add_flags, given
from qarl.evaluate.kernel_checks import Check, check_scheme
from qarl.kernels.protocol import Kernels
from qarl.kernels.select import select_kernels
from qarl.kernels.settings import DeviceSettings
from qarl.quant.formats import SCHEMES
from qarl.text import printable

_PACKAGES = ("qarl-rl", "torch", "triton", "transformers", "numpy")
_VARIABLES = ("QARL_KERNELS", "QARL_ISA", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, DeviceSettings.model_fields)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def run(args: argparse.Namespace) -> int:
    device = DeviceSettings.parse(given(args, DeviceSettings.model_fields)).device
    facts = _facts(select_kernels(device))
    if not args.json:
        # The facts come first, so that a report has them even if a kernel takes the process down.
        _show_facts(facts)
        print(f"\n{'scheme':8}{'mismatch':>10}{'GEMM error':>12}{'model error':>13}  result", flush=True)
    checks = {}
    for scheme in SCHEMES:
        checks[scheme] = check_scheme(device, scheme)
        if not args.json:
            print(printable(_row(scheme, checks[scheme])), flush=True)
    cache_check = check_scheme(device, "bf16", kv_cache="int8")
    ok = all(check.status != "failed" for check in [*checks.values(), cache_check])
    if args.json:
        schemes = {name: asdict(check) for name, check in checks.items()}
        print(json.dumps(facts | {"schemes": schemes, "kv_cache": {"int8": asdict(cache_check)}, "ok": ok}))
    else:
        print(printable(_row("int8 KV", cache_check)))
        print("\nAll is well." if ok else "\nA check failed. Please report it, with all of the above.")
    return 0 if ok else 1


def _show_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {item}" for key, item in value.items())
        if value:
            print(printable(f"{name.replace('_', ' '):16} {value}"))


def _facts(kernels: Kernels) -> dict[str, Any]:
    return {
        "kernels": kernels.name,
        "device": str(kernels.device),
        "gpu": torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else None,
        "instruction_set": kernels.instruction_set,
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "versions": _versions(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return versions


def _row(scheme: str, check: Check) -> str:
    figures = (check.mismatch, check.gemm_error, check.model_error)
    mismatch, gemm, model = ("-" if figure is None else f"{figure:.2g}" for figure in figures)
    result = f"{check.status}: {check.reason}" if check.reason else check.status
    return f"{scheme:8}{mismatch:>10}{gemm:>12}{model:>13}  {result}"
