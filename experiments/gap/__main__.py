"""Train the headline's uncorrected and aligned arms, each at its best rate, and print their accuracies as JSON.

`python -m experiments.run gap` runs the whole comparison.
"""

import argparse
import json

from experiments.gap.protocol import HEADLINE
from experiments.gap.runs import trained


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.gap", description=__doc__)
    parser.add_argument("--headline", action="store_true", required=True, help="run the headline's two arms")
    parser.add_argument("--seed", type=int, default=0, help="of the samples and of the problems' order")
    seed = parser.parse_args().seed
    runs = [HEADLINE.best_run(arm, seed) for arm in ("uncorrected", "aligned")]
    print(json.dumps({run.arm: trained(run)["test"] for run in runs}))


if __name__ == "__main__":
    main()
