"""Puts the runs' content, the charting library, the script and the styles into one file."""

import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from qarl.errors import QarlError
from qarl.run import files
from qarl.run.logs import strict
from qarl.run.report.content import describe_run

REPORT = "report.html"
_SCRIPTS = ("common.js", "summary.js", "charts.js", "responses.js")
_SIGNATURE = b'<meta name="generator" content="qarl">'


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write the page to `out`. Only an earlier report is replaced."""
    page = _render(folders)
    with files.writing(out, "Free some space, or write the report elsewhere with `qarl report --out`."):
        if out.exists() and not _is_replaceable(out):
            raise QarlError(f"{out} exists and is not a qarl report. Move it, or name a new file with --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(out, page)


def _render(folders: Sequence[Path]) -> str:
    runs = []
    for name, folder in zip(_names(folders), folders, strict=True):
        runs.append({"name": name, **describe_run(folder)})
    data = json.dumps(strict(runs), separators=(",", ":"), default=str)
    # Without a literal "<", no text in the data can end the <script> element that holds it.
    data = data.replace("<", "\\u003c")

    # The chartkick package is how Chart.js comes from PyPI. Nothing else of it is used.
    chart_js = resources.files("chartkick") / "django/static/chartkick/Chart.bundle.js"
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        runs=data,
        library=chart_js.read_text("utf-8"),
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def _asset(name: str) -> str:
    return resources.files("qarl.run.report").joinpath("assets", name).read_text("utf-8")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(512)
    return not head or _SIGNATURE in head


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with their parents where those are needed to tell them apart."""
    paths = [folder.resolve() for folder in folders]
    names = [path.name for path in paths]
    if len(set(names)) == len(set(paths)):
        return names
    shared_parent = os.path.commonpath(paths)
    return [str(path.relative_to(shared_parent)) for path in paths]
