"""Naming and loading a function that the user wrote: a reward, an objective, an advantage, a tool or an environment.

It is given as the function itself, as `FILE.py:FUNCTION`, or as `PACKAGE.MODULE:FUNCTION`.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from qarl.errors import QarlError
from qarl.settings import user_path

UserFunction = str | Callable[..., Any]

UNREPEATABLE = "python:"
"""Starts the text of a function that no text can load, such as a lambda."""


def is_function_text(text: str) -> bool:
    """Whether the text has one of the forms that name a function."""
    return bool(re.fullmatch(rf".+\.py:\w+|\w+(\.\w+)*:\w+|{UNREPEATABLE}.+", text))


def function_name(function: UserFunction) -> str:
    """A short name, for messages and metrics."""
    if isinstance(function, str):
        return function.rpartition(":")[2]
    function = getattr(function, "func", function)  # A partial has no name of its own.
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def function_text(function: UserFunction) -> str:
    """What a run records: text that loads the function from any folder, or else `python:NAME`."""
    name = function_name(function)
    if not isinstance(function, str):
        file = _defining_file(function)
        return function_text(f"{file}:{name}") if file else UNREPEATABLE + name
    source = function.rpartition(":")[0]
    if source.endswith(".py"):
        return f"{user_path(source).resolve()}:{name}"
    local_module = Path(source.replace(".", "/") + ".py")
    if source and not function.startswith(UNREPEATABLE) and local_module.is_file():
        return f"{local_module.resolve()}:{name}"
    return function


def function_file(function: UserFunction) -> str | None:
    """The user's file that holds the function, if there is one."""
    file = function_text(function).rpartition(":")[0]
    return file if file.endswith(".py") and Path(file).is_file() else None


def load_function(text: str) -> Any:
    """Run the file, or import the module, and return the function. What the user's code raises is passed on."""
    return _load_function(text, {})


def load_functions(functions: Iterable[UserFunction]) -> list[Any]:
    """Like `load_function`, but a file that holds several of them runs once, so they share its variables."""
    modules: dict[str, ModuleType] = {}
    return [_load_function(each, modules) if isinstance(each, str) else each for each in functions]


@contextlib.contextmanager
def pickled_by_value_if_needed(functions: Iterable[UserFunction]) -> Iterator[None]:
    """Pickle a function's code, not its name, when a worker could not import its module."""
    modules = set()
    for function in functions:
        module = inspect.getmodule(getattr(function, "func", function))
        package = module.__name__.partition(".")[0] if module else "builtins"
        if package not in ("builtins", "__main__", "qarl") and not importlib.machinery.PathFinder.find_spec(package):
            modules.add(module)
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _load_function(text: str, modules: dict[str, ModuleType]) -> Any:
    """`modules` holds those that are loaded already, by their source."""
    source, _, name = function_text(text).rpartition(":")
    if text.startswith(UNREPEATABLE):
        raise QarlError(
            f"the function {name} was given from Python. "
            "Pass it to qarl.train again, or put it in a file and give FILE.py:FUNCTION."
        )
    if source not in modules:
        modules[source] = _load_file(Path(source)) if source.endswith(".py") else _load_module(source)
    module = modules[source]
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise QarlError(f"{source} has no function named {name} (it has: {', '.join(own) or 'none'}).")
    return getattr(module, name)


def _defining_file(function: Callable[..., Any]) -> str | None:
    """The file of a function at the top level of a plain module, which is neither the script nor in a package."""
    module = inspect.getmodule(function)
    if module is None or module.__name__ == "__main__" or module.__package__:
        return None
    file = getattr(module, "__file__", None) or ""
    is_top_level = getattr(module, function_name(function), None) is function
    return file if is_top_level and file.endswith(".py") else None


def _load_module(name: str) -> ModuleType:
    _search_last(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise QarlError(f"there is no module named {name}. Install it, or give FILE.py:FUNCTION.") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise QarlError(f"the file {path} does not exist. Check its path, which starts from {Path.cwd()}.")
    package = path.parent
    while (package.parent / "__init__.py").is_file() and package != package.parent:
        package = package.parent
    in_package = (path.parent / "__init__.py").is_file()

    # Only a file that needs its package imports it: verl's graders stand alone, and verl is slow to import.
    if _has_relative_import(path):
        _search_last(package.parent)
        if not _imports_from(package.name, package):
            raise QarlError(f"{path} is in a package named {package.name}, and so is other code. Rename the folder.")
        parts = path.relative_to(package.parent).with_suffix("").parts
        return importlib.import_module(".".join(parts))

    _search_last(path.parent)
    if in_package:
        _search_last(package.parent)
    # Under its own name, a child process can import it too. A name such as math_verify stays the library's.
    has_own_name = _imports_from(path.stem, path)
    name = path.stem if has_own_name and path.stem not in sys.modules else f"_user_{path.stem}"
    if in_package or not has_own_name:
        return _run_file(path, name)
    with _search_first(path.parent):
        return _run_file(path, name)


def _run_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _has_relative_import(path: Path) -> bool:
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    return any(isinstance(node, ast.ImportFrom) and node.level > 0 for node in nodes)


def _imports_from(name: str, path: Path) -> bool:
    """Whether `import NAME` finds this file or folder."""
    spec = None if name in sys.builtin_module_names else importlib.machinery.PathFinder.find_spec(name)
    if spec is None:
        return False
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(location).resolve() == path for location in locations)


def _search_last(folder: Path) -> None:
    """Make the folder's files importable, after the installed libraries."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextlib.contextmanager
def _search_first(folder: Path) -> Iterator[None]:
    """Let a file import its neighbours as a script would, and then give libraries their names back."""
    loaded_before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - loaded_before:
            top_name = name.partition(".")[0]
            for neighbour in (folder / f"{top_name}.py", folder / top_name / "__init__.py"):
                imported = neighbour.parent if neighbour.name == "__init__.py" else neighbour
                if neighbour.is_file() and not _imports_from(top_name, imported.resolve()):
                    sys.modules.pop(name, None)
