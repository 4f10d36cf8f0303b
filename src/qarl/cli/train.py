"""`qarl train`: train, then say what changed."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show
from qarl.data.messages import question_of
from qarl.distributed.ranks import is_main_rank
from qarl.errors import QarlError
from qarl.settings import flag
from qarl.training.api import Run, run_training
from qarl.training.recipes import bundled_names, resolve
from qarl.training.settings import COMPONENTS, TrainSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl train [RECIPE] [flags]"
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"a TOML file, or {', '.join(bundled_names())}; flags override it"
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    for title, settings in COMPONENTS.items():
        add_flags(parser.add_argument_group(title), settings)


def run(args: argparse.Namespace) -> None:
    flags = given(args, TrainSettings)
    if args.recipe is None:
        _refuse_swallowed_recipe(flags)
    result, examples = run_training(resolve(args.recipe, flags))
    if not is_main_rank():
        return
    summary = _summarize(result)
    if args.json:
        print(json.dumps(summary))
    else:
        show("\n".join(["", *_describe(summary, examples)]))


def _refuse_swallowed_recipe(flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if isinstance(value, list) and value[1:] and (value[-1].endswith(".toml") or value[-1] in bundled_names()):
            raise QarlError(f"{flag(name)} takes a list, and took {value[-1]} too. Put the recipe before the flags.")


def _summarize(result: Run) -> dict[str, Any]:
    first, last = result.metrics[0], result.metrics[-1]
    gaps = [row["mismatch/max_abs"] for row in result.metrics if row.get("mismatch/max_abs") is not None]
    names = [key for key in last if key.startswith("eval/") and key.endswith("/accuracy")]
    return {
        "out": str(result.path),
        "model": str(result.path / "model"),
        "steps": last["step"],
        "mismatch": max(gaps, default=None),
        "accuracy": {
            key[len("eval/") : -len("/accuracy")]: {
                "before": first.get(key) if first["step"] == 0 else None,
                "after": last[key],
            }
            for key in names
        },
    }


def _describe(summary: dict[str, Any], examples: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    for name, accuracy in summary["accuracy"].items():
        before = "" if accuracy["before"] is None else f"{accuracy['before']:.1%} before, "
        yield f"Accuracy on {name}: {before}{accuracy['after']:.1%} after"
    pairs = zip(examples.get("before", []), examples.get("after", []), strict=False)
    if same := [(before, after) for before, after in pairs if before["prompt"] == after["prompt"]]:
        improved = [(before, after) for before, after in same if after["correct"] and not before["correct"]]
        old, new = (improved or same)[0]
        yield f"{'One that improved' if improved else 'One problem'}: {_short(question_of(old['prompt']))}"
        for label, example in (("before", old), ("after", new)):
            yield f"  {label:6} ({'right' if example['correct'] else 'wrong'}): {_short(example['response'])}"
    if summary["mismatch"] is None:
        yield "Mismatch: not measured, since no logged step had anything to learn from"
    else:
        yield f"Mismatch between sampler and learner, the largest measured in any step: {summary['mismatch']:.3g}"
    yield f"Model: {summary['model']}"
    yield f"Report: {summary['out']}/report.html"


def _short(text: str) -> str:
    return textwrap.shorten(text, 300, placeholder=" ...")
