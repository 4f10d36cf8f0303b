"""`qarl eval`: accuracy, pass@k and a confidence interval for each set."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show, table
from qarl.evaluate.sets import EvalSetSettings, evaluate_sets, resolve

_LEFT_OUT = ("data", "eval_data", "overlong_tokens", "overlong_penalty")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl eval MODEL --data D... [flags]"
    parser.epilog = "For a run folder, the run's own settings replace these defaults."
    parser.add_argument("model", metavar="MODEL", help="a hub name, a model folder or a run folder")
    parser.add_argument(
        "--data",
        dest="eval_data",
        action="extend",
        nargs="+",
        default=argparse.SUPPRESS,
        metavar="D",
        help="The sets, each scored apart: files, hub data sets, or arithmetic, which means its held-out split.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_flags(parser, EvalSetSettings, only=[name for name in EvalSetSettings.model_fields if name not in _LEFT_OUT])


def run(args: argparse.Namespace) -> None:
    result = evaluate_sets(args.model, resolve(args.model, given(args, EvalSetSettings)))
    if args.json:
        print(json.dumps(result))
    else:
        show(*_describe(result))


def _describe(result: dict[str, Any]) -> Iterator[str]:
    sampled = f"{result['samples_per_prompt']} for each problem at temperature {result['temperature']:g}"
    yield (
        f"{result['model']} in {result['scheme']}: responses of up to {result['max_new_tokens']} tokens, "
        f"{sampled if result['temperature'] else 'greedy'}"
    )
    sizes = list(next(iter(result["sets"].values()))["pass_at"])[1:]
    heading = ["set", "problems", "accuracy", "95% interval", *(f"pass@{k}" for k in sizes)]
    rows = [[*heading, "reward", "length", "truncated"]]
    for name, each in result["sets"].items():
        (low, high), reward = each["interval"], each["reward"]["mean"]
        row = [name, str(each["problems"]), f"{each['accuracy']:.1%}", f"{low:.1%} to {high:.1%}"]
        row += [f"{each['pass_at'][k]:.1%}" for k in sizes]
        rows.append(
            [*row, "-" if reward is None else f"{reward:.3f}", f"{each['length']:.0f}", f"{each['truncated']:.1%}"]
        )
    yield table(rows)
