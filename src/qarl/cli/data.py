"""`qarl data`: show how a file is read."""

import argparse
import json

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show
from qarl.data.loading import load_training
from qarl.data.settings import DataSettings
from qarl.records import Problem

SHOWN_PROBLEMS = 3
SHOWN_CHARACTERS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="a file, a hub data set, or arithmetic")
    add_flags(parser, DataSettings.model_fields, only=["prompt_column", "answer_column"])
    parser.add_argument("--no-answer", action="store_true", help="Need no answers, as when the reward is your own.")
    parser.add_argument("--json", action="store_true", help="Print every usable problem, one on each line.")


def run(args: argparse.Namespace) -> None:
    problems = load_training(
        DataSettings.parse(given(args, DataSettings.model_fields)), need_answer=not args.no_answer
    ).problems
    if args.json:
        for problem in problems:
            print(json.dumps({"prompt": problem.prompt, "answer": problem.answer}))
        return
    shown = enumerate(problems[:SHOWN_PROBLEMS], 1)
    show(*(f"Problem {number} of {len(problems)}\n{_describe(problem)}" for number, problem in shown))


def _describe(problem: Problem) -> str:
    if isinstance(problem.prompt, str):
        parts = [("prompt", problem.prompt)]
    else:
        parts = [(message["role"], message["content"]) for message in problem.prompt]
    lines = []
    for name, text in [*parts, ("answer", problem.answer or "(none)")]:
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[:SHOWN_CHARACTERS]}... ({len(text):,} characters)"
        lines.append(f"  {name + ':':7} " + text.replace("\n", "\n" + " " * 10))
    return "\n".join(lines)
