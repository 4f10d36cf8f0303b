"""Episodes of four turns with a tool that sleeps 200 ms, beside single responses with as many sampled tokens.

    python -m benchmarks.episodes

The episodes' time includes starting their processes, waiting for the tool, and computing its results' tokens.
"""

import argparse
import json
import statistics
import time
from typing import Any

import qarl
from qarl.data.arithmetic import arithmetic

TURNS = 4
SLEEP_SECONDS = 0.2


class SlowTool:
    """A text environment, since SmolLM2's chat template has no tools. Tools run in the same way."""

    def __init__(self) -> None:
        self.turns = 0

    def step(self, text: str) -> dict[str, Any]:
        self.turns += 1
        if self.turns == TURNS:
            return {"observations": [], "reward": 0.0, "done": True}
        time.sleep(SLEEP_SECONDS)
        return {"observations": [{"role": "user", "content": "Go on."}], "reward": 0.0, "done": False}


def tokens_per_second(policy: Any, args: argparse.Namespace, **keywords: Any) -> float:
    prompts = [row["prompt"] for row in arithmetic(held_out=True)[: args.prompts]]
    started = time.perf_counter()
    rollouts = policy.generate(prompts, samples=args.samples, ignore_eos=True, **keywords)
    seconds = time.perf_counter() - started
    sampled = sum(rollout.length for rollout in rollouts)
    assert sampled == args.prompts * args.samples * TURNS * args.turn_tokens
    return sampled / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--turn-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    policy = qarl.load(args.model)
    policy.generate(["Warm up."], max_new_tokens=4)
    single, episodes = [], []
    for _ in range(args.repeats):
        single.append(tokens_per_second(policy, args, max_new_tokens=TURNS * args.turn_tokens))
        episodes.append(
            tokens_per_second(policy, args, max_new_tokens=args.turn_tokens, environment=SlowTool, max_turns=TURNS)
        )
    ratio = statistics.median(episodes) / statistics.median(single)
    print(json.dumps({"single_turn": single, "episodes": episodes, "ratio": ratio, **vars(args)}))


if __name__ == "__main__":
    main()
