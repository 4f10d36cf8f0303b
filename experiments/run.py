"""Run whatever experiments/results/ still lacks. Then print every table, and write those of docs/results.md.

Several copies can share the work, best with OMP_NUM_THREADS=1. word-problems needs QARL_DATA.
"""

import argparse
import sys

from experiments import band, comparison, low_bit, tables, word_problems
from experiments.gap import real_model, runs
from experiments.jobs import work_through
from qarl import QarlError

STUDIES = {
    "gap": runs.plan,
    "gap-real": real_model.plan,
    "comparison": comparison.plan,
    "band": band.plan,
    "low-bit": low_bit.plan,
    "word-problems": word_problems.plan,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.run", description=__doc__)
    parser.add_argument("study", nargs="?", choices=[*STUDIES, "tables"], help="by default, every study")
    chosen = parser.parse_args().study
    try:
        for name, plan in STUDIES.items():
            if chosen in (None, name):
                work_through(plan)
    except QarlError as error:
        sys.exit(f"error: {error}")
    for name in tables.TABLES:
        print(f"## {name}\n\n{tables.markdown(name)}")
    tables.PAGE.write_text(tables.filled(tables.PAGE.read_text()))


if __name__ == "__main__":
    main()
