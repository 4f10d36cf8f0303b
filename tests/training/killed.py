"""Runs `qarl train` in forked processes that get a signal, and then again. Forking spares each the imports."""

import importlib
import os
import signal
import sys
import traceback
from pathlib import Path

from qarl.cli import main
from qarl.model.folder import ModelFolder

# The signal arrives just before the first of Python's audit events that has this name and names this path.
MOMENTS = {
    "kill-in-a-step": (signal.SIGKILL, "os.rename", "rollouts/step-000003", -signal.SIGKILL),
    "kill-in-the-first-checkpoint": (signal.SIGKILL, "open", "checkpoints/step-000002.", -signal.SIGKILL),
    "kill-in-a-checkpoint": (signal.SIGKILL, "open", "checkpoints/step-000004.", -signal.SIGKILL),
    "kill-in-the-model": (signal.SIGKILL, "os.rename", "/model.", -signal.SIGKILL),
    "ctrl-c": (signal.SIGINT, "os.rename", "rollouts/step-000003", 130),
    "sigterm": (signal.SIGTERM, "os.rename", "rollouts/step-000003", 143),
}


def command(out, number=None, event=None, path=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    pending = [number]

    def interrupt(name, arguments):
        if pending and name == event and path in str(arguments[0]):
            os.kill(os.getpid(), pending.pop())

    sys.addaudithook(interrupt)
    try:
        os._exit(main(["train", *sys.argv[3:], "--out", str(out)]))
    except SystemExit as exit:
        os._exit(exit.code)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    importlib.import_module("qarl.training.assemble")
    ModelFolder(sys.argv[sys.argv.index("--model") + 1]).tokenizer.decode([])
    for name in sys.argv[2].split():
        out, (*moment, code) = Path(sys.argv[1], name), MOMENTS[name]
        assert command(out, *moment) == code, moment
        assert code < 0 or (out / "checkpoints/step-000003").exists(), moment
        assert command(out) == 0, moment
