"""Each metric as a curve of a bounded number of points."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from qarl.run.logs import Row

MAX_POINTS = 400


def describe_curves(metrics: Iterable[Row]) -> dict[str, dict[str, Any]]:
    steps, values = defaultdict(list), defaultdict(list)
    for row in metrics:
        for name, value in row.items():
            if name != "step" and is_number(value):
                steps[name].append(row["step"])
                values[name].append(value)
    return {name: _curve(name, steps[name], values[name]) for name in values}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _curve(name: str, steps: list[int], values: list[float]) -> dict[str, Any]:
    """A point is (first step, last step, value). In a long run it stands for several neighbouring steps."""
    # A mean would hide the one step at which a maximum jumps.
    keeps_largest = "max" in name and not name.startswith("eval/")
    per_point = math.ceil(len(values) / MAX_POINTS)
    points = []
    for start in range(0, len(values), per_point):
        own_steps = steps[start : start + per_point]
        own_values = values[start : start + per_point]
        value = max(own_values) if keeps_largest else sum(own_values) / len(own_values)
        points.append((own_steps[0], own_steps[-1], float(f"{value:.6g}")))
    return {
        "points": points,
        "merged_by": "largest" if keeps_largest else "mean",
        "first": values[0],
        "last": values[-1],
        "max": max(values),
        "sum": sum(values),
    }
