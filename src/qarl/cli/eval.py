"""`qarl eval`: accuracy, pass@k and a confidence interval for each set."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import describe_difference, show, table
from qarl.evaluate.sets import evaluate_sets
from qarl.evaluate.settings import EvalSetSettings, resolve, resolve_pair

_LEFT_OUT = {"data", "eval_data", "response_column", "overlong_tokens", "overlong_penalty"}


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
    parser.add_argument(
        "--against",
        metavar="OTHER",
        help="Evaluate this model too, and give MODEL's paired difference from it with a 95%% interval.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    fields = EvalSetSettings.fields()
    add_flags(parser, fields, only=fields.keys() - _LEFT_OUT)


def run(args: argparse.Namespace) -> None:
    flags = given(args, EvalSetSettings.fields())
    if args.against is None:
        result = evaluate_sets(args.model, resolve(args.model, flags))
    else:
        settings, other_settings = resolve_pair(args.model, args.against, flags)
        result = evaluate_sets(args.model, settings, (args.against, other_settings))
    if args.json:
        print(json.dumps(result))
    else:
        show(*_describe(result))


def _describe(result: dict[str, Any]) -> Iterator[str]:
    sampled = "greedy"
    if result["temperature"]:
        sampled = f"{result['samples_per_prompt']} for each problem at temperature {result['temperature']:g}"
    yield f"{result['model']} in {result['scheme']}: responses of up to {result['max_new_tokens']} tokens, {sampled}"
    yield _table(result["sets"])
    if "against" not in result:
        return
    yield f"Against {result['against']['model']} in {result['against']['scheme']}:"
    yield _table({name: figures["against"] for name, figures in result["sets"].items()})
    yield "\n".join(_difference(name, figures) for name, figures in result["sets"].items())


def _table(sets: dict[str, dict[str, Any]]) -> str:
    """Accuracy is shown only if the reward says what is correct."""
    graded = any(figures["graded"] for figures in sets.values())
    rows = []
    for name, figures in sets.items():
        cells = {"set": name, "problems": str(figures["problems"])}
        if graded:
            low, high = figures["interval"]
            cells["accuracy"] = f"{figures['accuracy']:.1%}"
            cells["95% interval"] = f"{low:.1%} to {high:.1%}"
            for k, value in figures["pass_at"].items():
                if k != "1":
                    cells[f"pass@{k}"] = f"{value:.1%}"
        reward = figures["reward"]["mean"]
        cells["reward" if graded else "mean reward"] = "-" if reward is None else f"{reward:.3f}"
        if "turns" in figures:
            cells["turns"] = f"{figures['turns']:.1f}"
            cells["failed calls"] = f"{figures['failed_calls']} of {figures['calls']}"
            cells["failed episodes"] = str(figures["failures"])
        cells["length"] = f"{figures['length']:.0f}"
        cells["truncated"] = f"{figures['truncated']:.1%}"
        rows.append(list(cells.values()))
    return table([list(cells), *rows])


def _difference(name: str, figures: dict[str, Any]) -> str:
    if figures["difference"] is None:
        return f"Paired difference on {name}: none, since no problem has a score from both models"
    described = describe_difference(figures["difference"], figures["difference_interval"], figures["graded"])
    return f"Paired difference on {name}, n = {figures['paired_problems']}: {described}"
