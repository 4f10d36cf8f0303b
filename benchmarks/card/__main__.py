"""Test, tune or benchmark the GPU kernels, within a time limit and with no network."""

import argparse
import importlib
import json
import platform
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks.card.cases import FAULTS, Result, run_queues
from benchmarks.card.shapes import REAL, TINY
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels

# Each module has `queues(sizes)`, its cases with the most valuable first, and `summary(results, sizes)`.
PARTS = {"test": "benchmarks.card.suite", "tune": "benchmarks.card.tune", "bench": "benchmarks.card.bench"}
# A case that hangs may not take all of the time.
_SHARE_OF_ONE_CASE = 1 / 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sh benchmarks/card.sh", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", type=Path, help="gets PART.jsonl, a line as each case ends, and PART.md, a summary")
    parser.add_argument("--dry-run", action="store_true", help="a few cases at tiny shapes, under Triton's interpreter")
    parser.add_argument("--only", type=re.compile, default="", help="run only cases whose names match this expression")
    parser.add_argument("--seconds", type=float, default=450, help="the time limit, with compiling (default: 450)")
    return parser.parse_args()


def describe_machine(dry_run: bool) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    device = "A dry run, whose timings mean nothing" if dry_run else torch.cuda.get_device_name()
    return f"{device}. Python {platform.python_version()}, {versions}."


def describe_outcomes(results: list[Result]) -> list[str]:
    """How many cases ended in each way, and what each fault was."""
    statuses = [result["status"] for result in results]
    lines = [", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))]
    for result in results:
        if result["status"] in FAULTS:
            last_line = result["error"].strip().splitlines()[-1]
            lines.append(f"- {result['name']} {result['status']}: {last_line:.200}")
    return lines


def main() -> int:
    args = parse_arguments()
    deadline = psutil.Process().create_time() + args.seconds
    try:
        select_kernels("cpu" if args.dry_run else "cuda")
        args.folder.mkdir(parents=True, exist_ok=True)
    except (QarlError, OSError) as error:
        sys.exit(f"error: {error}")

    part = importlib.import_module(PARTS[args.part])
    sizes = TINY if args.dry_run else REAL
    queues = [queue.matching(args.only) for queue in part.queues(sizes)]
    if not any(queue.cases for queue in queues):
        sys.exit(f"error: no case matches {args.only.pattern}. See the names in an earlier {args.part}.jsonl.")

    machine = describe_machine(args.dry_run)
    results = []
    with (args.folder / f"{args.part}.jsonl").open("w", buffering=1) as file:
        file.write(json.dumps({"machine": machine}) + "\n")
        for result in run_queues(queues, _SHARE_OF_ONE_CASE * args.seconds, deadline):
            results.append(result)
            file.write(json.dumps(result) + "\n")
            if result["status"] != "not reached":
                print(f"{deadline - time.time():3.0f} s left. {result['name']}: {result['status']}")

    summary = "\n".join([machine, "", *part.summary(results, sizes), "", *describe_outcomes(results), ""])
    (args.folder / f"{args.part}.md").write_text(summary)
    print(f"\n{summary}")
    return int(any(result["status"] in FAULTS for result in results))


if __name__ == "__main__":
    sys.exit(main())
