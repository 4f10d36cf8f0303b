"""The `qarl` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

import qarl
from qarl.errors import QarlError
from qarl.run.notes import notes_shown
from qarl.text import printable

COMMANDS = {
    "train": "train a model",
    "eval": "measure accuracy, pass@k and a confidence interval on each set",
    "data": "show how a file is read",
    "mismatch": "show what each scheme costs a model, and the gap between sampler and learner",
    "report": "write one self-contained HTML page about one run or several",
    "export": "write a run's model for serving",
    "serve": "serve a policy behind OpenAI's API",
    "doctor": "show the device and kernels in use, and check exactness",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QarlError(f"{message}. See `{self.prog} --help`.")

    def refuse_unknown(self, word: str) -> NoReturn:
        from qarl.settings import closest, flag

        if not word.startswith("--"):
            self.error(f"{word} was not expected")
        given = word.partition("=")[0]
        known = [_setting_name(option) for option in self._option_string_actions if option.startswith("--")]
        if close := closest(_setting_name(given), known):
            raise QarlError(f"there is no flag {given}. Did you mean {flag(close)}?")
        self.error(f"there is no flag {given}")


def _setting_name(option: str) -> str:
    return option.removeprefix("--").replace("-", "_")


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="qarl", description="Reinforcement learning with exact low-precision rollouts.")
    parser.add_argument("--version", action="version", version=f"qarl {qarl.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False)
        # Only the chosen command is imported, so that the light ones start without torch.
        if argv[:1] == [name]:
            module = importlib.import_module(f"qarl.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, refuse_unknown=command.refuse_unknown)
    try:
        if argv[:1] and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
            parser.error(f"a command comes first, and {argv[0]} is not one")
        args, unknown = parser.parse_known_args(argv)
        if unknown:
            args.refuse_unknown(unknown[0])
        with notes_shown():
            return args.run(args) or 0
    except QarlError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
