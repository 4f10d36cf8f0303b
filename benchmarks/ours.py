"""One workload on qarl, through the code that users run. Prints one line of JSON, as the peers' scripts do."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from itertools import cycle, islice
from typing import Any

import qarl
from benchmarks import workloads
from benchmarks.peers.common import peak_memory_gib, report


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these settings that the command names. The others keep qarl's defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def rollout(args: argparse.Namespace) -> dict[str, Any]:
    policy = qarl.load(args.model, **given(args, "scheme", "head_scheme", "kv_cache"))
    work = workloads.rollout(args.batch, args.new_tokens, args.group)
    policy.generate(work.prompts[:1], samples=1, max_new_tokens=2)
    started = time.perf_counter()
    policy.generate(work.prompts, work.samples, 1)
    prefill, started = time.perf_counter() - started, time.perf_counter()
    rollouts = policy.generate(work.prompts, work.samples, work.new_tokens, workloads.TEMPERATURE, ignore_eos=True)
    seconds, tokens = time.perf_counter() - started, sum(len(each.token_ids) for each in rollouts)
    decoded = (tokens - len(rollouts)) / (seconds - prefill)
    return {"tokens_per_second": tokens / seconds, "decode_tokens_per_second": decoded, "seconds": seconds}


def step(args: argparse.Namespace) -> dict[str, Any]:
    spent = time_the_parts() if args.profile else Counter[str]()
    if args.ignore_eos:
        from qarl.model.folder import ModelFolder

        ModelFolder.end_tokens = frozenset()
    rows = max(args.rows, args.prompts)
    data, started = list(islice(cycle(workloads.step_problems(rows)), rows)), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:

        def stop(metrics: dict[str, Any]) -> None:
            if metrics["step"] > args.warm_up:
                raise _Measured(metrics, time.perf_counter() - started, peak_memory_gib())

        try:
            qarl.train(
                model=args.model,
                data=data,
                reward=workloads.parity_reward,
                prompts_per_step=args.prompts,
                samples_per_prompt=args.samples,
                max_new_tokens=args.new_tokens,
                lr=workloads.LEARNING_RATE,
                out=out,
                callback=stop,
                cuda_graphs=not args.profile,  # A replay would pass the timers by.
                **given(args, "scheme", "head_scheme", "kv_cache", "backward", "optimizer"),
            )
        except _Measured as measured:
            metrics, seconds, peak = measured.args
    return {
        "seconds_per_step": metrics["time/step"],
        "seconds_before_step": seconds - metrics["time/step"],
        "peak_memory_gib": peak,
        "rollout_seconds": metrics["time/rollout"],
        "generated_tokens": metrics["tokens/generated"],
        "trained_tokens": metrics["tokens/trained"],
        "mismatch": metrics["mismatch/max_abs"],
        "shares": {name: seconds / metrics["time/step"] for name, seconds in spent.most_common()},
    }


class _Measured(Exception):
    """Ends the run with the figures of the measured step, taken before its checkpoint is written."""


def time_the_parts() -> Counter[str]:
    """Wrap each kernel with a timer. Time goes to the outermost part, and the count starts with the step."""
    from qarl.kernels.cpu.lm_head import SparseHeadBackward
    from qarl.kernels.cpu.products import IntegerBackward
    from qarl.kernels.products import DequantizedBackward
    from qarl.kernels.select import select_kernels
    from qarl.learn.optimizer import Optimizer
    from qarl.model.weights import Weights
    from qarl.training.experience import Collector

    spent = Counter[str]()
    running: list[str] = []

    def wrap(owner: object, method: str, label: str | Callable[..., str]) -> None:
        original = getattr(owner, method)

        def timed(*args: Any, **keywords: Any) -> Any:
            running.append(label if isinstance(label, str) else label(*args))
            started = time.perf_counter()
            result = original(*args, **keywords)
            name = running.pop()
            if not running:
                spent[name] += time.perf_counter() - started
            return result

        setattr(owner, method, timed)

    kernels = select_kernels()
    wrap(type(kernels), "gemm", lambda _, x, weight, *rest: f"forward gemm, {weight.scheme.weights.name}")
    for method in ("attention", "rms_norm", "swiglu", "score", "sample"):
        wrap(type(kernels), method, f"forward {method}")
    for method in ("attention", "rms_norm", "swiglu", "score"):
        wrap(type(kernels.gradients), method, f"backward {method}")
    for products in (DequantizedBackward, IntegerBackward):
        wrap(products, "__init__", "backward unpacking")
        wrap(products, "input_gradient", "backward product for the input")
        wrap(products, "add_weight_gradient", "backward product for the weight")
    for method in ("keep", "backward"):
        wrap(SparseHeadBackward, method, "backward head")
    wrap(Optimizer, "step", "optimizer")
    for method in ("quantize", "flipped_since"):
        wrap(Weights, method, "requantizing and packing")
    begin = Collector.begin
    Collector.begin = lambda *args: spent.clear() or begin(*args)
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["rollout", "step"])
    parser.add_argument("--model", default=workloads.MODEL)
    for setting in ("--scheme", "--head-scheme", "--kv-cache", "--backward", "--optimizer"):
        parser.add_argument(setting, help="as in `qarl train`")
    parser.add_argument("--batch", type=int, default=workloads.PROMPTS * workloads.SAMPLES, help="of a rollout")
    parser.add_argument("--group", type=int, help="samples of each prompt in a rollout; by default set by --batch")
    parser.add_argument("--prompts", type=int, default=workloads.PROMPTS, help="of a step")
    parser.add_argument("--samples", type=int, default=workloads.SAMPLES, help="of a step")
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS)
    parser.add_argument("--rows", type=int, default=0, help="of a step's data, if more than it uses")
    parser.add_argument("--ignore-eos", action="store_true", help="make a step's responses all of full length")
    parser.add_argument("--warm-up", type=int, default=0, help="steps before the measured one")
    parser.add_argument("--profile", action="store_true", help="give each kernel's share of the step, on a CPU")
    args = parser.parse_args()
    figures = rollout(args) if args.workload == "rollout" else step(args)
    note = "With sampling and log-probs, and with prefill except in the decode figure."
    report("qarl", version("qarl-rl"), args, note, **{"peak_memory_gib": peak_memory_gib()} | figures)


if __name__ == "__main__":
    main()
