"""Each rank's memory and traffic: calculated for the paper's models, or measured on CPU ranks beside the estimate.

The dimensions in paper_models.json come from public copies and descriptions of the configs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

import qarl
from benchmarks import workloads
from benchmarks.peers.common import peak_memory_gib
from qarl.data.prompts import encode_prompt
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder
from qarl.training.memory import GIB, estimate, settle_gradient_sync
from qarl.training.recipes import resolve
from qarl.training.traffic import traffic

GPUS = (1, 8, 16, 64)
# What an 80 GB card has.
CAPACITY = 79 * GIB
PROBLEMS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(10, 22)]
STEP = {"model": workloads.MODEL, "steps": 2, "prompts_per_step": 6, "samples_per_prompt": 4, "max_new_tokens": 8}
STEP |= {"gradient_sync": "micro-batch"}
CASES = [("w8a8", "adamw", 1), ("w8a8", "adamw", 2), ("w8a8", "adamw", 3), ("w4a16", "muon", 3)]


def calculated() -> str:
    lines = [
        "| model | GPUs | masters, gradients, optimizer | quantized replica | peak | codes sent | gradients sent | Muon sent | gradient sync |",  # noqa: E501
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for name, raw in json.loads(Path(__file__).with_name("paper_models.json").read_text()).items():
        short = name.rpartition("/")[2]
        config, recipe = read_config(raw), resolve(short.lower(), {})
        prompt = recipe.prompts.max_prompt_tokens or 1
        for gpus in GPUS:
            settings = settle_gradient_sync(config, recipe, prompt, gpus, on_gpus=True, capacity=CAPACITY)
            held = estimate(config, settings, prompt, gpus, on_gpus=True)
            sizes = [held["masters and gradients"] + held["optimizer"], held["quantized weights"], sum(held.values())]
            sizes += traffic(config, settings, prompt, gpus).values()
            cells = [f"{size / GIB:,.1f}" for size in sizes]
            sync = settings.update.gradient_sync if gpus > 1 else ""
            lines.append(_row(short if gpus == 1 else "", gpus, *cells, sync))
    return "\n".join(lines)


def measured() -> str:
    """Each figure is the largest among the ranks. The estimate leaves out the freed blocks that `malloc` keeps."""
    lines = [
        "| scheme, optimizer | ranks | peak memory, GiB | estimate | sent in a step, MiB | estimate |",
        "|---|---|---|---|---|---|",
    ]
    folder = ModelFolder(workloads.MODEL)
    for scheme, optimizer, ranks in CASES:
        settings = resolve(None, STEP | {"data": PROBLEMS, "scheme": scheme, "optimizer": optimizer})
        prompt = len(encode_prompt(PROBLEMS[0]["question"], folder.tokenizer, settings.prompts))
        with tempfile.TemporaryDirectory() as out:
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
            command = [*launcher, "-m", "benchmarks.scaling", "rank", scheme, optimizer, out]
            subprocess.run(command, check=True, stdout=sys.stderr)
            figures = [json.loads(path.read_text()) for path in Path(out).glob("*.json")]
        memory = max(each["memory"] for each in figures), sum(estimate(folder.config, settings, prompt, ranks).values())
        sent = max(each["sent"] for each in figures)
        expected = sum(traffic(folder.config, settings, prompt, ranks, on_cpus=True).values())
        cells = [f"{memory[0]:.2f}", f"{memory[1] / GIB:.2f}", f"{sent / 2**20:.0f}", f"{expected / 2**20:.0f}"]
        lines.append(_row(f"`{scheme}`, `{optimizer}`", ranks, *cells))
    return "\n".join(lines)


def be_a_rank(scheme: str, optimizer: str, out: str) -> None:
    """The peak covers loading and saving too. Bytes are all that the process writes in the second step, by Linux."""
    ModelFolder.end_tokens = frozenset()
    written: list[int] = []
    qarl.train(
        **STEP,
        data=PROBLEMS,
        reward=_every_other,
        scheme=scheme,
        optimizer=optimizer,
        device="cpu",
        out=Path(out, "run"),
        callback=lambda _: written.append(psutil.Process().io_counters().write_chars),
    )
    figures = {"memory": peak_memory_gib(), "sent": written[1] - written[0]}
    Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(figures))


def _every_other(completions: list[Any], **_: Any) -> list[float]:
    """So that every response is trained."""
    return [float(index % 2) for index in range(len(completions))]


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["calculated", "measured", "rank"])
    parser.add_argument("case", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.table == "rank":
        be_a_rank(*args.case)
    else:
        print(calculated() if args.table == "calculated" else measured())
