"""What the peers' scripts share: where their files lie, their common flags, and the line that they print."""

import argparse
import json
import os
import resource
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import workloads

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = ROOT / ".venv-peers"
PYTHON = ENVIRONMENT / "bin" / "python"
BUILD = ROOT / "build" / "peers"
CTRANSLATE2_MODEL = BUILD / "ctranslate2-int8"
LLAMA_CPP_PYTHON = "0.3.38"
"""The release whose source distribution holds the copy of llama.cpp that is built."""
RELEASE = "c429e22"
"""The commit of qarl that today's is compared with. It is installed among the peers, and runs its own benchmarks."""
RELEASE_SOURCE = BUILD / f"qarl-{RELEASE}"
CORES = runpy.run_path(str(ROOT / "src/qarl/kernels/cores.py"))["usable_cores"]()
"""As today's qarl counts them, which the peers' environment cannot import."""


def llama_build(avx2: bool) -> Path:
    return BUILD / ("llama-avx2" if avx2 else "llama-native")


def gguf(weights: str) -> Path:
    return BUILD / f"{weights}.gguf"


def prepared(path: Path) -> str:
    if not path.exists():
        raise SystemExit(f"error: there is no {path}. Run `python -m benchmarks.peers.prepare` (see its --help).")
    return str(path)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS, help="tokens per response")
    parser.add_argument("--avx2", action="store_true", help="use no instruction set beyond AVX2")
    return parser


def hold_to_avx2() -> None:
    """Limit torch, CTranslate2, oneDNN and MKL. They read these variables once, so call this before importing them."""
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", CT2_FORCE_CPU_ISA="AVX2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2"
    )


def peak_memory_gib() -> float:
    """This process's peak resident memory."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    # Linux carries ru_maxrss over from the parent process. VmHWM starts afresh.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def time_rollout(generate: Callable[[int], int], work: workloads.RolloutWorkload) -> dict[str, float]:
    """Time one call of `generate`, which takes the length of a response and gives the number of tokens that it made."""
    start = time.perf_counter()
    tokens = generate(work.new_tokens)
    seconds = time.perf_counter() - start
    if tokens != work.generated_tokens:
        raise SystemExit(f"error: the peer generated {tokens} tokens, not {work.generated_tokens}.")
    return {"tokens_per_second": tokens / seconds, "seconds": seconds}


def report(peer: str, version: str, settings: argparse.Namespace, note: str, **figures: Any) -> None:
    print(json.dumps({"peer": peer, "version": version, **figures, "settings": vars(settings), "note": note}))
