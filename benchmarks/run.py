"""Run qarl and its peers in turns, and print the medians and their ratios. Leave the machine otherwise idle."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers import common
from benchmarks.suites import GPU_SUITES, SUITES, Suite
from qarl.kernels.select import select_kernels

RESULTS = common.ROOT / "build" / "benchmarks"


@dataclass(frozen=True)
class Figure:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        median, low, high = (f"{value:,.{digits}f}" for value in (self.median, min(self.values), max(self.values)))
        return median if len(self.values) == 1 else f"{median} ({low} to {high})"


def measure(command: str, avx2: bool) -> dict[str, Any] | None:
    """One process. None if it is a peer that is not installed."""
    module, *arguments = command.split()
    folder = str(common.ROOT)
    if module == "ours":
        words = [sys.executable, "-m", "benchmarks.ours", *arguments]
    elif module == "release":
        words = [str(common.PYTHON), "-m", "benchmarks.ours", *arguments]
        folder = common.prepared(common.RELEASE_SOURCE)
    else:
        words = [str(common.PYTHON), "-m", f"benchmarks.peers.{module}", *arguments, *["--avx2"] * avx2]
    # PYTHONPATH could put today's source in the release's place.
    environment = os.environ if module == "ours" else {**os.environ, "PYTHONPATH": ""}
    finished = subprocess.run(words, capture_output=True, text=True, cwd=folder, env=environment)
    if finished.returncode and module == "vllm_rollout" and "No module named" in finished.stderr:
        return None
    if finished.returncode:
        raise SystemExit(f"{finished.stderr}\nerror: `{command}` failed.")
    return json.loads(finished.stdout.splitlines()[-1])


def run_suite(name: str, suite: Suite, rounds: int, avx2: bool) -> None:
    runs: dict[str, list[dict[str, Any]]] = {}
    for round in range(suite.rounds or rounds):
        for label, command in suite.contenders.items():
            print(f"{name}, round {round + 1}: {label}", file=sys.stderr)
            if result := measure(command, avx2):
                runs.setdefault(label, []).append(result)
                (RESULTS / f"{name}.json").write_text(json.dumps(runs, indent=1))
    print("\n".join(describe(name, suite, runs)), flush=True)


def figure(runs: list[dict[str, Any]], key: str) -> Figure | None:
    values = [run[key] for run in runs if key in run]
    return Figure(values) if values else None


def speedup(ours: list[dict[str, Any]], peer: list[dict[str, Any]], key: str) -> Figure:
    """A ratio for each round, of speeds or of times."""
    ratios = [our_run[key] / peer_run[key] for our_run, peer_run in zip(ours, peer, strict=True)]
    if key.endswith("per_second"):
        return Figure(ratios)
    return Figure([1 / ratio for ratio in ratios])


def describe(name: str, suite: Suite, runs: dict[str, list[dict[str, Any]]]) -> list[str]:
    lines = [f"\n## {name}\n", f"| | {' | '.join(suite.columns)} |", "|---" * (1 + len(suite.columns)) + "|"]
    for label in suite.contenders:
        cells = [str(figure(runs[label], key) or "") if label in runs else "not installed" for key in suite.columns]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    lines.append("")
    for ours, peer in suite.ratios:
        if ours in runs and peer in runs:
            for key in suite.columns[: suite.compared]:
                lines.append(f"- {ours} against {peer}, {key}: {speedup(runs[ours], runs[peer], key)} times as fast")
    for label, (first, *_) in runs.items():
        lines += [f"- {label}: {part} {share:.1%}" for part, share in first.get("shares", {}).items()]
    notes = {f"{run['peer']} {run['version']}: {run['note']}" for run, *_ in runs.values()}
    return [*lines, "", *sorted(notes)]


def main() -> None:
    on_gpu = select_kernels().device.type != "cpu"
    suites = GPU_SUITES if on_gpu else SUITES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["rollout", "step"], help=f"of {', '.join(suites)}; or all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hold qarl and the peers to AVX2")
    args = parser.parse_args()
    names = list(suites) if args.suites == ["all"] else args.suites
    if unknown := set(names) - set(suites):
        parser.error(f"there is no suite named {min(unknown)}")
    if args.avx2:
        common.hold_to_avx2()
        os.environ["QARL_ISA"] = "avx2"

    RESULTS.mkdir(parents=True, exist_ok=True)
    kernels, cpuinfo = select_kernels(), Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text().partition("model name")[2].partition("\n")[0].strip("\t: ") if cpuinfo.exists() else ""
    print(f"{cpu or platform.machine()}, {common.CORES} cores, kernels {kernels.name} {kernels.instruction_set}")
    for name in names:
        run_suite(name, suites[name], args.rounds, args.avx2)


if __name__ == "__main__":
    main()
