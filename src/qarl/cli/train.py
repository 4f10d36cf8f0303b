"""`qarl train`: train, then say what changed."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import describe_difference, show
from qarl.data.messages import question_of
from qarl.distributed.ranks import is_main_rank
from qarl.errors import QarlError
from qarl.settings import flag
from qarl.training.api import Run, run_training
from qarl.training.recipes import bundled_names, resolve
from qarl.training.settings import TrainSettings

_MEASURES = {"accuracy": "Accuracy", "reward": "Mean reward", "loss": "Loss"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl train [RECIPE] [flags]"
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"a TOML file, or {', '.join(bundled_names())}; flags override it"
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    for title, fields in TrainSettings.sections().items():
        add_flags(parser.add_argument_group(title), fields)


def run(args: argparse.Namespace) -> None:
    flags = given(args, TrainSettings.fields())
    if args.recipe is None:
        _refuse_swallowed_recipe(flags)
    settings = resolve(args.recipe, flags)
    result, examples = run_training(settings)
    if not is_main_rank():
        return
    summary = _summarize(result)
    if args.json:
        print(json.dumps(summary))
    else:
        lines = [] if settings.is_supervised else [_describe_mismatch(summary["mismatch"])]
        show("\n".join(["", *lines, *_describe(summary, examples)]))


def _refuse_swallowed_recipe(flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if not isinstance(value, list) or len(value) < 2:
            continue
        last = value[-1]
        if last.endswith(".toml") or last in bundled_names():
            raise QarlError(f"{flag(name)} takes a list, and took {last} too. Put the recipe before the flags.")


def _summarize(result: Run) -> dict[str, Any]:
    first, last = result.metrics[0], result.metrics[-1]
    before = first if first["step"] == 0 else {}
    gaps = [row["mismatch/max_abs"] for row in result.metrics if row.get("mismatch/max_abs") is not None]
    accuracy, evaluation = {}, {}
    for key in last:
        if key.startswith("eval/") and key.endswith("/accuracy"):
            name = key.removeprefix("eval/").removesuffix("/accuracy")
            accuracy[name] = {"before": before.get(key), "after": last[key]}
            evaluation[name] = _summarize_set(f"eval/{name}/", before, last)
        elif key.startswith("eval/") and key.endswith("/loss"):
            name = key.removeprefix("eval/").removesuffix("/loss")
            evaluation[name] = _summarize_set(f"eval/{name}/", before, last)
    return {
        "out": str(result.path),
        "model": str(result.path / "model"),
        "steps": last["step"],
        "mismatch": max(gaps, default=None),
        "accuracy": accuracy,
        "evaluation": evaluation,
    }


def _summarize_set(prefix: str, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """A figure is None where the logs lack it, as those of an earlier release do."""

    def interval(name: str) -> list[float] | None:
        low, high = after.get(f"{prefix}{name}_low"), after.get(f"{prefix}{name}_high")
        return None if low is None or high is None else [low, high]

    measure = "accuracy" if after.get(prefix + "graded", True) else "reward"
    if prefix + "loss" in after:
        measure = "loss"
    return {
        "measure": measure,
        "problems": after.get(prefix + "problems"),
        "before": before.get(prefix + measure),
        "after": after.get(prefix + measure),
        "interval": interval(measure),
        "gain": after.get(prefix + "gain"),
        "gain_interval": interval("gain"),
    }


def _describe_mismatch(mismatch: float | None) -> str:
    if mismatch is None:
        return "Mismatch: not measured, since no logged step had anything to learn from"
    return f"Mismatch between sampler and learner, the largest measured in any step: {mismatch:.3g}"


def _describe(summary: dict[str, Any], examples: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    yield f"Model: {summary['model']}"
    yield f"Report: {summary['out']}/report.html"
    graded = all(figures["measure"] == "accuracy" for figures in summary["evaluation"].values())
    yield from _describe_example(examples, graded)
    for name, figures in summary["evaluation"].items():
        yield _describe_set(name, figures)


def _describe_set(name: str, figures: dict[str, Any]) -> str:
    graded = figures["measure"] == "accuracy"

    def number(value: float | None) -> str:
        if value is None:
            return "none"
        return f"{value:.1%}" if graded else f"{value:.3f}"

    line = f"{_MEASURES[figures['measure']]} on {name}: "
    if figures["before"] is not None:
        line += f"{number(figures['before'])} before, "
    line += f"{number(figures['after'])} after"
    if figures["interval"]:
        low, high = figures["interval"]
        line += f" (95% interval {number(low)} to {number(high)})"
    if figures["problems"]:
        line += f", n = {figures['problems']}"
    if figures["gain_interval"]:
        line += f". Paired difference: {describe_difference(figures['gain'], figures['gain_interval'], graded)}"
    return line


def _describe_example(examples: dict[str, list[dict[str, Any]]], graded: bool) -> Iterator[str]:
    """One problem's response before and after training: one that improved, if there is one."""
    pairs = zip(examples.get("before", []), examples.get("after", []), strict=False)
    same = [(before, after) for before, after in pairs if before["prompt"] == after["prompt"]]
    if not same:
        return
    improved = [(before, after) for before, after in same if after["correct"] and not before["correct"]]
    old, new = (improved or same)[0]
    title = "One that improved" if improved else "One problem"
    yield f"{title}: {_short(question_of(old['prompt']))}"
    for label, example in (("before", old), ("after", new)):
        verdict = " (right)" if example["correct"] else " (wrong)"
        yield f"  {label:6}{verdict if graded else ''}: {_short(example['response'])}"


def _short(text: str) -> str:
    return textwrap.shorten(text, 300, placeholder=" ...")
