"""What can be known of the GPU kernels without a card. Every figure is compiled or calculated, and none is timed."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import triton

from benchmarks.gpu_binaries import usage
from benchmarks.gpu_dry_run import MODELS, NUM_LAYERS
from benchmarks.gpu_launches import Launch, decode_step, update
from qarl.quant.formats import CACHE_FORMATS, SCHEMES

# Each takes a card's capability, a model's config, a scheme and the cache's format.
WORKLOADS: dict[str, Callable[..., list[Launch]]] = {
    "decode 1 x 4096": partial(decode_step, rows=1, context=4096),
    "decode 64 x 4096": partial(decode_step, rows=64, context=4096),
    "decode 256 x 512": partial(decode_step, rows=256, context=512),
    "update 8 x 1024": partial(update, responses=8, length=1024),
}
# Instructions for each tensor-core instruction before 4-bit codes were repacked, by card and scheme. This command
# printed them with Triton 3.9 in the commit that added it.
FIRST_4_BIT_LOOP = {(80, "w4a16"): 19.9, (80, "w4a8"): 22.8, (90, "w4a16"): 94.0, (90, "w4a8"): 127.5}
# The constants that tell a kernel's binaries apart in the table.
_SHOWN = ("N", "K", "WIDTH", "ROWS", "COLUMNS", "SPREAD")


def print_totals(card: int, model: str, scheme: str, kv_cache: str) -> None:
    """A model of one layer and a model of two give the cost of a layer, and so that of the whole."""
    config = MODELS[model]
    more_layers = NUM_LAYERS[model] - 1
    print("\n| workload | launches, calculated | GB, calculated |\n|---|---|---|")
    for name, workload in WORKLOADS.items():
        one = workload(card, config, scheme, kv_cache)
        two = workload(card, replace(config, layers=config.layers * 2), scheme, kv_cache)
        launches = len(one) + more_layers * (len(two) - len(one))
        moved = _bytes(one) + more_layers * (_bytes(two) - _bytes(one))
        print(f"| {name} | {launches:,} | {moved / 1e9:,.1f} |", flush=True)


def print_kernels(card: int, model: str, scheme: str, kv_cache: str, only: list[str] | None) -> None:
    """One row for each binary, under the first workload that launches it."""
    print("\n| workload | kernel | registers | spilled bytes | shared KiB | inner loop | per tensor instruction |")
    print("|---|---|---|---|---|---|---|")
    seen = set()
    for name, workload in WORKLOADS.items():
        for launch in workload(card, MODELS[model], scheme, kv_cache):
            if not launch.again or (only and launch.name not in only):
                continue
            binary = launch.compile(card)
            if binary.hash in seen:
                continue
            seen.add(binary.hash)
            used = usage(binary)
            constants = " ".join(f"{key}={launch.constants[key]}" for key in _SHOWN if key in launch.constants)
            mix = ", ".join(f"{count} {kind}" for kind, count in sorted(used.inner_loop.items()))
            ratio = f"{used.per_tensor_instruction:.1f}" if used.per_tensor_instruction else ""
            resources = f"{used.registers} | {used.spilled_bytes} | {used.shared_bytes / 1024:.0f}"
            print(f"| {name} | {launch.name} {constants} | {resources} | {mix} | {ratio} |", flush=True)


def _bytes(launches: list[Launch]) -> int:
    return sum(launch.bytes for launch in launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-8B")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=["w8a8", "w4a16"])
    parser.add_argument("--kv-cache", choices=CACHE_FORMATS, default="int8")
    parser.add_argument("--cards", nargs="+", type=int, choices=[80, 89, 90], default=[80, 90])
    parser.add_argument("--kernels", nargs="*", help="compile only these, such as _gemm. By default, all")
    args = parser.parse_args()

    print(f"Compiled with Triton {triton.__version__}. Nothing here was run on a GPU.")
    print("Bytes count each operand of each launch once, and every expert whether or not a token chose it.")
    for scheme in args.schemes:
        for card in args.cards:
            print(f"\n## {args.model}, {scheme}, {args.kv_cache} cache, sm_{card}")
            if scheme == "fp8" and card < 89:
                print("\nThis card has no FP8 tensor cores.")
                continue
            print_totals(card, args.model, scheme, args.kv_cache)
            if args.kernels != []:
                print_kernels(card, args.model, scheme, args.kv_cache, args.kernels)


if __name__ == "__main__":
    main()
