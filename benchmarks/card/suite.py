"""`card.sh test`: the tests that run the kernels, one case each."""

import io
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.card import device
from benchmarks.card.cases import Case, Queue, Result
from benchmarks.card.shapes import Sizes

_ROOT = Path(__file__).resolve().parents[2]
_PATHS = ("tests/cuda", "tests/test_exactness.py", "tests/kernels")
_DRY_RUN_PATHS = ("tests/cuda", "tests/kernels")
_OPTIONS = ("-q", "--tb=short", "-p", "no:cacheprovider")


class _Listener:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.tests: list[pytest.Function] = []
        self.reports: list[pytest.TestReport | pytest.CollectReport] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = session.items

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.reports.append(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def queues(sizes: Sizes) -> list[Queue]:
    paths = _DRY_RUN_PATHS if sizes.dry_run else _PATHS
    found, _ = _pytest("--collect-only", "-m", "not real_model", *(str(_ROOT / path) for path in paths))
    # A file that cannot be imported becomes a case, which then fails with the reason.
    names = [report.nodeid for report in found.reports if report.failed]
    tests = [test for test in found.tests if _runs_kernels(test, sizes)]
    if sizes.dry_run:
        tests = _first_of_each_file(tests)
    names += [test.nodeid for test in _breadth_first(tests)]
    cases = [Case(name, partial(run_test, name)) for name in names]
    return [Queue(cases, device.SIDE_WORKERS)]


def summary(results: list[Result], sizes: Sizes) -> list[str]:
    counts = Counter((result["name"].partition("::")[0], result["status"]) for result in results)
    lines = ["| file | status | tests |", "|---|---|---|"]
    for (file, status), count in sorted(counts.items()):
        lines.append(f"| {file} | {status} | {count} |")
    return lines


def run_test(name: str) -> Result:
    torch.set_num_threads(1)
    ran, output = _pytest(str(_ROOT / name))
    if not ran.reports or any(report.failed for report in ran.reports):
        explanation = [line for line in output.splitlines() if line.startswith("E ")]
        return {"status": "failed", "error": "\n".join([output, *explanation[:1]])}
    return {"status": "skipped" if any(report.skipped for report in ran.reports) else "ok"}


def _pytest(*arguments: str) -> tuple[_Listener, str]:
    listener = _Listener()
    with redirect_stdout(io.StringIO()) as output:
        pytest.main([*_OPTIONS, *arguments], plugins=[listener])
    return listener, output.getvalue()


def _runs_kernels(test: pytest.Function, sizes: Sizes) -> bool:
    """The other tests need no card, and some need the C++ kernels."""
    if test.get_closest_marker("gpu"):
        return not sizes.dry_run
    return "kernels" in test.fixturenames or (sizes.dry_run and "interpreted" in test.name)


def _first_of_each_file(tests: list[pytest.Function]) -> list[pytest.Function]:
    firsts = {}
    for test in tests:
        firsts.setdefault(test.path, test)
    return list(firsts.values())


def _breadth_first(tests: list[pytest.Function]) -> list[pytest.Function]:
    """Every function's first case, then every function's second, so that the deadline costs only variants."""
    seen: Counter[object] = Counter()
    turns = {}
    for test in tests:
        turns[test] = seen[test.function]
        seen[test.function] += 1
    return sorted(tests, key=turns.get)
