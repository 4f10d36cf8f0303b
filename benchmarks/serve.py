"""`qarl serve` under 32 `openai` clients at once, beside `policy.generate` on the same 32 prompts.

    python -m benchmarks.serve

The library, whole replies and streamed replies take turns. The clients share the machine with the server, so their
own work counts against it. Speeds are in tokens a second, and CPU times in microseconds a token.
"""

import argparse
import asyncio
import json
import re
import secrets
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import openai
import psutil

import qarl
from benchmarks import workloads
from benchmarks.workloads import RolloutWorkload


@contextmanager
def running_server(model: str, flags: list[str]) -> Iterator[tuple[str, int]]:
    """Its address and its process's id."""
    command = [sys.executable, "-m", "qarl", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if url := re.search(r"http://127\.0\.0\.1:\d+/v1", line):
                    yield url[0], server.pid
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("error: the server did not start.")
        finally:
            server.terminate()


def from_library(policy: Any, workload: RolloutWorkload) -> list[str]:
    rollouts = policy.generate(workload.prompts, 1, workload.new_tokens, ignore_eos=True)
    assert sum(rollout.length for rollout in rollouts) == workload.generated_tokens
    return [rollout.text for rollout in rollouts]


async def from_server(client: openai.AsyncOpenAI, model: str, workload: RolloutWorkload, stream: bool) -> list[str]:
    async def complete(prompt: list[int], seed: int) -> str:
        options = {"model": model, "prompt": prompt, "max_tokens": workload.new_tokens, "seed": seed}
        create = partial(client.completions.create, **options, extra_body={"ignore_eos": True})
        if stream:
            parts = [chunk async for chunk in await create(stream=True, stream_options={"include_usage": True})]
        else:
            parts = [await create()]
        assert parts[-1].usage.completion_tokens == workload.new_tokens
        return "".join(choice.text for part in parts for choice in part.choices)

    return await asyncio.gather(*(complete(prompt, seed) for seed, prompt in enumerate(workload.prompts)))


def measure(sample: Callable[[], list[str]], num_tokens: int, server_id: int) -> tuple[dict[str, float], str]:
    """The figures, and the first prompt's text."""

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(psutil.Process(server_id).cpu_times()[:2])

    before = clocks()
    texts = sample()
    seconds, own_cpu, server_cpu = (end - start for start, end in zip(before, clocks(), strict=True))
    cpu_times = {"own_cpu": 1e6 * own_cpu / num_tokens, "server_cpu": 1e6 * server_cpu / num_tokens}
    return {"speed": num_tokens / seconds} | cpu_times, texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--calibration", default="auto")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "deprecated$")  # The client says so of /v1/completions.
    policy = qarl.load(args.model, calibration=args.calibration)
    key = secrets.token_hex()
    flags = ["--calibration", args.calibration, "--api-key", key]
    with running_server(args.model, flags) as (url, server_id), asyncio.Runner() as loop:
        client = openai.AsyncOpenAI(
            base_url=url, api_key=key, http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
        )
        ways = {
            "library": partial(from_library, policy),
            "whole": lambda workload: loop.run(from_server(client, args.model, workload, stream=False)),
            "streamed": lambda workload: loop.run(from_server(client, args.model, workload, stream=True)),
        }
        for sample in ways.values():
            sample(workloads.rollout(2, new_tokens=4))

        workload = workloads.rollout(args.clients, args.new_tokens, group=1)
        rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ways}
        first_texts = set()
        for _ in range(args.rounds):
            for name, sample in ways.items():
                figures, text = measure(partial(sample, workload), workload.generated_tokens, server_id)
                rounds[name].append(figures)
                first_texts.add(text)
        loop.run(client.close())

    # The first prompt has seed 0 and index 0 in every way.
    assert len(first_texts) == 1, "the server and the library gave different texts"
    speeds = {name: statistics.median(each["speed"] for each in figures) for name, figures in rounds.items()}
    ratios = {name: speeds[name] / speeds["library"] for name in ("whole", "streamed")}
    print(json.dumps({"ratios": ratios, "speeds": speeds, "by_round": rounds, **vars(args)}))


if __name__ == "__main__":
    main()
