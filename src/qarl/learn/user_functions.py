"""Naming, loading and calling a user's loss or advantage function, with errors that name it."""

import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qarl.errors import QarlError, StepFailed
from qarl.user_code import UNREPEATABLE, function_name, is_function_text, load_function


def check_choice(choice: Any, built_in: Collection[str]) -> Any:
    """For a setting's validator: `choice` is a built-in name, a function, or the text that stands for a function."""
    if not isinstance(choice, str) or choice in built_in:
        return choice
    if not is_function_text(choice):
        raise ValueError(f"choose {', '.join(built_in)} or FILE.py:FUNCTION")
    return choice


@dataclass(frozen=True)
class NamedFunction:
    label: str
    """Such as "the objective my_loss"."""
    function: Callable[..., Any]

    @staticmethod
    def load(role: str, choice: str | Callable[..., Any]) -> "NamedFunction":
        """`role` is "objective" or "advantage"."""
        if isinstance(choice, NamedFunction):
            return choice
        label = f"the {role} {function_name(choice)}"
        if callable(choice):
            return NamedFunction(label, choice)
        if choice.startswith(UNREPEATABLE):
            raise QarlError(f"{label} was given from Python, or is a folder's own. Give the function again.")
        try:
            function = load_function(choice)
        except QarlError as error:
            raise QarlError(f"{label} cannot be loaded: {error}") from None
        except (Exception, SystemExit) as error:
            raise QarlError(f"{label} cannot be loaded: {_describe(error)}") from error
        if not callable(function):
            raise QarlError(f"{label} is not a function. Check --{role}.")
        return NamedFunction(label, function)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise self.failure(f"raised {_describe(error)}") from error

    def failure(self, cause: str) -> StepFailed:
        return StepFailed(f"{self.label} {cause}")


def _describe(error: BaseException) -> str:
    """The exception, and the line of the user's own file that it came from."""
    text = f"{type(error).__name__}: {error!s:.300}"
    own_package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith((own_package, "<frozen"))]
    if not users:
        return text
    last = [frame for frame in users if frame.filename == users[0].filename][-1]
    return f"{text} ({Path(last.filename).name}, line {last.lineno})"
