"""Draw docs/comparison.svg from the committed results. It needs matplotlib.

No prompt is used twice, so the rollouts' accuracy is on unseen problems. At an arm's chosen rate, the line is the mean
of the seeds and the shade their range.
"""

import matplotlib.pyplot as plt
import numpy as np

from experiments import comparison
from experiments.analysis import WINDOW, running_mean
from experiments.jobs import ROOT, result
from experiments.tables import ARMS, finals, rate_text

COLOURS = ["#555555", "#d55e00", "#e69f00", "#56b4e9", "#0060a0"]


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qarl", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, len(comparison.RATES), figsize=(9, 3.2), layout="constrained", sharey=True)
    steps, lines = range(WINDOW, comparison.SHARED["steps"] + 1), {}
    for axes, rate in zip(panels, comparison.RATES, strict=True):
        for (arm, label), colour in zip(ARMS.items(), COLOURS, strict=True):
            searched = result(comparison.search_name(arm, rate))
            runs = finals(arm) if rate == comparison.chosen_rate(arm) else []
            curves = 100 * np.array([running_mean(run["reward/mean"]) for run in runs or filter(None, [searched])])
            if len(curves):
                [lines[label]] = axes.plot(steps, curves.mean(0), color=colour)
                axes.fill_between(steps, curves.min(0), curves.max(0), color=colour, alpha=0.12, linewidth=0)
        axes.set(xlabel="step", xticks=steps[::4])
        axes.set_title(f"lr {rate_text(rate)}", fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel=f"right responses, % of {WINDOW} steps", ylim=(0, None))
    shown = [label for label in ARMS.values() if label in lines]
    figure.legend(map(lines.get, shown), shown, loc="outside upper center", ncols=5, frameon=False, fontsize=8)
    figure.savefig(ROOT / "docs" / "comparison.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
