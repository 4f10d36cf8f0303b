"""Draw docs/gap.svg from the committed results. It needs matplotlib.

A line is the mean of the seeds, and its shade their range. Each arm is at its own best rate.
"""

import matplotlib.pyplot as plt
import numpy as np

from experiments.gap import real_model
from experiments.gap.protocol import HEADLINE, STUDIES, Study
from experiments.gap.report import LABELS
from experiments.gap.runs import BLOCK
from experiments.jobs import ROOT, Result, result

COLOURS = {
    "bf16": "#555555",
    "uncorrected": "#d55e00",
    "tis": "#e69f00",
    "score-centering": "#009e73",
    "aligned": "#0060a0",
}


def runs_of(study: Study) -> dict[str, list[Result]]:
    return {arm: study.results(arm) for arm in COLOURS if arm in study.arms}


def main() -> None:
    panels = {
        "Small model, raw rewards": runs_of(HEADLINE),
        "Small model, normalized advantages": runs_of(STUDIES["normalized advantages"]),
        "SmolLM2-135M, raw rewards": {arm: [result(real_model.name_of(arm))] for arm in real_model.REAL_ARMS},
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qarl", "font.family": "sans-serif"})
    figure, all_axes = plt.subplots(1, len(panels), figsize=(9, 3), layout="constrained", sharey=True)
    for axes, (title, arms) in zip(all_axes, panels.items(), strict=True):
        for arm, runs in arms.items():
            curves = 100 * np.array([run["reward"] for run in runs])
            steps = BLOCK * np.arange(1, curves.shape[1] + 1)
            axes.plot(steps, curves.mean(0), color=COLOURS[arm], label=LABELS[arm])
            axes.fill_between(steps, curves.min(0), curves.max(0), color=COLOURS[arm], alpha=0.12, linewidth=0)
        axes.set(xlabel="step", xlim=(0, None))
        axes.set_title(title, fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set(ylabel="right rollouts, %", ylim=(0, 102))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(ROOT / "docs" / "gap.svg", metadata={"Date": None, "Creator": None}, facecolor="white")


if __name__ == "__main__":
    main()
