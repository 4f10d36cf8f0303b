"""Loading a user's function, which may happen in the main process."""

import importlib
import sys

import pytest

from qarl.errors import QarlError
from qarl.user_code import function_file, function_text, load_function


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into the current folder, beside an installed library named `some_library`."""

    def write_file(name, code=""):
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)

    write_file("../site/some_library.py", "ORIGIN = 'library'")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    monkeypatch.chdir(tmp_path / "project")
    loaded = set(sys.modules)
    yield write_file
    for name in set(sys.modules) - loaded:
        del sys.modules[name]


@pytest.mark.parametrize("text", ["kit/sub/pay.py:f", "kit.sub.pay:f", "kit:f"])
def test_a_file_in_a_package_imports_from_it(write, text):
    write("kit/__init__.py", "from .sub.pay import f")
    write("kit/rates.py", "RATE = 3")
    write("kit/sub/__init__.py")
    write("kit/sub/pay.py", "from ..rates import RATE\nf = lambda: RATE")
    assert load_function(text)() == 3


def test_a_file_that_stands_alone_does_not_import_its_package(write):
    write("kit/__init__.py", "raise ImportError")
    write("kit/rates.py", "RATE = 3")
    write("kit/pay.py", "import rates\nf = lambda: rates.RATE")
    assert load_function("kit/pay.py:f")() == 3


@pytest.mark.parametrize("in_package", [False, True])
def test_a_file_named_after_a_library_imports_the_library(write, in_package):
    write("kit/__init__.py" if in_package else "kit/notes.txt")
    write("kit/some_library.py", "from some_library import ORIGIN\nf = lambda: ORIGIN")
    assert load_function("kit/some_library.py:f")() == "library"


def test_a_neighbour_hides_a_library_only_from_the_file(write):
    write("some_library.py", "ORIGIN = 'neighbour'")
    write("pay.py", "import some_library\nf = lambda: some_library.ORIGIN")
    assert load_function("pay.py:f")() == "neighbour"
    assert importlib.import_module("some_library").ORIGIN == "library"


def test_files_of_one_name_stay_apart(write):
    write("a/pay.py", "f = lambda: 1")
    write("b/pay.py", "f = lambda: 2")
    assert [load_function(f"{folder}/pay.py:f")() for folder in "aba"] == [1, 2, 1]


def test_a_local_module_is_recorded_as_its_file(write, tmp_path):
    write("kit/pay.py")
    assert function_file("kit.pay:f") == str(tmp_path / "project/kit/pay.py")
    assert function_text("json:loads") == "json:loads"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent.py:f", "does not exist"),
        ("absent.pay:f", "no module named absent.pay"),
        ("pay.py:g", r"no function named g \(it has: f\)"),
        ("python:lambda", "given from Python"),
    ],
)
def test_what_cannot_be_loaded_is_named(write, text, message):
    write("pay.py", "def f(): pass")
    with pytest.raises(QarlError, match=message):
        load_function(text)
