"""What is compared: arms, in the headline's setting and in variations of it.

In every setting, each arm trains with seed 0 at each rate. Its rate is the one with the best validation accuracy, and
it trains at that rate with the other seeds too. Seed 0 also chose the rate, which flatters it a little in every arm.
The uncorrected arm also trains at bf16's rate, as does a user who quantizes the rollouts and changes nothing else.
"""

from dataclasses import dataclass, replace
from typing import Any

from experiments.band import PAPER, WIDER
from experiments.jobs import Result, result

RATES = (3e-5, 1e-4, 3e-4)
ARMS: dict[str, dict[str, Any]] = {
    "bf16": {"objective": "grpo"},
    "uncorrected": {"objective": "grpo", "learner": "bf16"},
    "tis": {"objective": "grpo", "learner": "bf16", "correction": "tis"},
    "score-centering": {"objective": "grpo", "learner": "bf16", "correction": "score-centering"},
    "aligned": {"objective": "grpo"},
    "tbpo": {"objective": "tbpo"},
    "wide-tbpo": {"objective": "tbpo"} | {f"tbpo_{side}": WIDER * bound for side, bound in PAPER.items()},
}
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "bf16": {"scheme": "bf16"},
    # Plain rounding, with a scale from each group's largest weight.
    "absmax": {"scheme": "w4a16", "calibration": "none", "scale_rule": "absmax", "kv_cache": "bf16"},
    "search": {"scheme": "w4a16", "calibration": "none", "kv_cache": "bf16"},
    "calibrated": {"scheme": "w4a16", "kv_cache": "bf16"},
    "w8a8": {"scheme": "w8a8", "calibration": "none", "kv_cache": "bf16"},
}


@dataclass(frozen=True)
class Setting:
    quantization: str = "absmax"
    advantage: str = "raw"
    fillers: int = 30
    updates_per_step: int = 1
    steps: int = 150
    warm_up_seed: int = 0

    @property
    def start_name(self) -> str:
        return f"gap/warm{self.warm_up_seed}-fillers{self.fillers}"


@dataclass(frozen=True)
class Run:
    setting: Setting
    arm: str
    lr: float
    seed: int

    @property
    def quantization(self) -> str:
        return "bf16" if self.arm == "bf16" else self.setting.quantization

    @property
    def name(self) -> str:
        """Settings that differ only in their quantization share their bf16 runs."""
        setting = self.setting
        folder = f"{setting.start_name}-{setting.advantage}-updates{setting.updates_per_step}"
        arm = "bf16" if self.arm == "bf16" else f"{self.quantization}-{self.arm}"
        return f"{folder}/{arm}-lr{self.lr:g}-seed{self.seed}"


@dataclass(frozen=True)
class Study:
    setting: Setting
    arms: tuple[str, ...] = ("bf16", "uncorrected", "aligned")
    seeds: int = 3

    def search(self, arm: str) -> list[Run]:
        return [Run(self.setting, arm, lr, seed=0) for lr in RATES]

    def chosen_rate(self, arm: str) -> float | None:
        """None until the arm's search is over. A tie goes to the lower rate."""
        accuracies = {}
        for run in self.search(arm):
            if not (found := result(run.name)):
                return None
            accuracies[run.lr] = found["validation"]
        return max(accuracies, key=accuracies.__getitem__)

    def best_run(self, arm: str, seed: int) -> Run:
        lr = self.chosen_rate(arm)
        if lr is None:
            raise SystemExit(f"error: the search for {arm}'s rate is unfinished. Run: python -m experiments.run gap")
        return Run(self.setting, arm, lr, seed)

    def runs(self, arm: str, rate_of: str | None = None) -> list[Run]:
        """One for each seed, at the rate of the arm itself or of another."""
        lr = self.chosen_rate(rate_of or arm)
        return [Run(self.setting, arm, lr, seed) for seed in range(self.seeds)] if lr else []

    def all_runs(self) -> list[Run]:
        """Those that are known so far: an arm's other seeds follow its search."""
        runs = []
        for arm in self.arms:
            runs += self.search(arm) + self.runs(arm)
        return runs + self.runs("uncorrected", rate_of="bf16")

    def results(self, arm: str, rate_of: str | None = None) -> list[Result]:
        """Empty until every seed has run."""
        found = [result(run.name) for run in self.runs(arm, rate_of)]
        return found if all(found) else []


HEADLINE = Study(Setting(), arms=("bf16", "uncorrected", "tis", "score-centering", "aligned", "tbpo"), seeds=5)
_NORMALIZED = Setting(advantage="normalized")
# Raw rewards are never negative, and TBPO differs most from GRPO on negative advantages.
SEVERAL_UPDATES = Study(
    replace(_NORMALIZED, updates_per_step=4, steps=75), arms=("bf16", "uncorrected", "aligned", "tbpo", "wide-tbpo")
)
STUDIES = {
    "none": HEADLINE,
    "normalized advantages": Study(_NORMALIZED),
    "normalized, four updates a step": SEVERAL_UPDATES,
    "responses of 10 tokens, and their own warm-up": Study(Setting(fillers=0)),
    "`w8a8`": Study(Setting(quantization="w8a8"), arms=("bf16", "uncorrected")),
    "calibration on": Study(Setting(quantization="calibrated")),
    "the default `--scale-rule`": Study(Setting(quantization="search")),
    "another warm-up": Study(Setting(warm_up_seed=1)),
}
