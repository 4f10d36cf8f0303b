"""`qarl data`: show how a file is read, and what a reward would pay on it."""

import argparse
import json
import logging

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show, table
from qarl.data.loading import load_training
from qarl.data.settings import DataSettings
from qarl.records import Problem
from qarl.rewards.settings import RewardSettings

log = logging.getLogger(__name__)

SHOWN_PROBLEMS = 3
SHOWN_CHARACTERS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="a file, a hub data set, or arithmetic")
    add_flags(parser, DataSettings.model_fields, only=["prompt_column", "answer_column"])
    parser.add_argument("--no-answer", action="store_true", help="Need no answers, as when the reward is your own.")
    parser.add_argument("--json", action="store_true", help="Print every usable problem, one on each line.")
    check = parser.add_argument_group("Checking a reward", "Any of these tries the reward on a sample of the rows.")
    reward_fields = [name for name in RewardSettings.model_fields if name.startswith("reward")]
    add_flags(check, RewardSettings.model_fields, only=reward_fields)


def run(args: argparse.Namespace) -> None:
    reward_flags = given(args, RewardSettings.model_fields)
    reward_settings = RewardSettings.parse(reward_flags)
    need_answer = reward_settings.needs_answer and not args.no_answer
    data_settings = DataSettings.parse(given(args, DataSettings.model_fields))
    problems = load_training(data_settings, need_answer).problems

    if args.json:
        for problem in problems:
            print(json.dumps({"prompt": problem.prompt, "answer": problem.answer}))
    else:
        paragraphs = []
        for number, problem in enumerate(problems[:SHOWN_PROBLEMS], 1):
            paragraphs.append(f"Problem {number} of {len(problems)}\n{_describe(problem)}")
        show(*paragraphs)
    if reward_flags:
        _show_reward_check(reward_settings, problems, as_note=args.json)


def _show_reward_check(settings: RewardSettings, problems: list[Problem], as_note: bool) -> None:
    """With `as_note`, the table goes to standard error, so that standard output holds only JSON."""
    # Imported here, since the graders are slow to import and most calls need none.
    from qarl.rewards.check import check_reward
    from qarl.rewards.rewarder import Rewarder

    with Rewarder(settings) as rewarder:
        check = check_reward(rewarder, problems)
    rows = [["response", "rows paid", "mean reward"]]
    for trial in check.trials:
        mean_reward = "-" if trial.mean_reward is None else f"{trial.mean_reward:.3g}"
        rows.append([trial.response, f"{trial.paid} of {trial.rows}", mean_reward])
    findings = f"The reward, on a sample of the rows:\n{table(rows)}"
    if as_note:
        log.info("%s", findings)
    else:
        show(f"\n{findings}")
    for warning in check.warnings:
        log.warning("%s", warning)


def _describe(problem: Problem) -> str:
    if isinstance(problem.prompt, str):
        parts = [("prompt", problem.prompt)]
    else:
        parts = [(message["role"], message["content"]) for message in problem.prompt]
    parts.append(("answer", problem.answer or "(none)"))
    lines = []
    for name, text in parts:
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[:SHOWN_CHARACTERS]}... ({len(text):,} characters)"
        indented = text.replace("\n", "\n" + " " * 10)
        lines.append(f"  {name + ':':7} {indented}")
    return "\n".join(lines)
