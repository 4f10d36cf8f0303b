"""Each evaluation set's score before training and at its latest evaluation, and the difference between them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from qarl.run.logs import Row
from qarl.run.report.curves import is_number

# A set's name may itself hold slashes.
_KEY = re.compile(r"eval/(?P<set>.*)/(?P<figure>[^/]*)", re.DOTALL)

Figures = dict[str, float]


def describe_evaluations(metrics: Iterable[Row], graded_by_default: bool) -> list[dict[str, Any]]:
    """`graded_by_default` stands in for the metric `graded` in runs that do not have it."""
    sets: dict[str, dict[int, Figures]] = defaultdict(lambda: defaultdict(dict))
    for row in metrics:
        for key, value in row.items():
            if (match := _KEY.fullmatch(key)) and is_number(value):
                sets[match["set"]][row["step"]][match["figure"]] = value
    return [_describe_set(name, by_step, graded_by_default) for name, by_step in sets.items()]


def _describe_set(name: str, by_step: dict[int, Figures], graded_by_default: bool) -> dict[str, Any]:
    step = max(by_step)
    latest = by_step[step]
    measure = "accuracy" if latest.get("graded", graded_by_default) else "reward"
    if "loss" in latest:
        measure = "loss"
    return {
        "name": name,
        "graded": measure == "accuracy",
        "key": f"eval/{name}/{measure}",
        "problems": latest.get("problems"),
        "step": step,
        "before": _estimate(by_step.get(0, {}), measure),
        "after": _estimate(latest, measure) if step > 0 else None,
        "gain": _estimate(latest, "gain"),
    }


def _estimate(figures: Figures, name: str) -> dict[str, float | None] | None:
    """A figure, with its 95% interval if that was logged."""
    if name not in figures:
        return None
    return {"value": figures[name], "low": figures.get(f"{name}_low"), "high": figures.get(f"{name}_high")}
