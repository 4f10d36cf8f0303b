"""The run folders in `fixtures/`, and the commands that made them."""

import json
import shutil
from pathlib import Path

from released.program import command
from released.same_bits import tensor_digests

FIXTURES = Path(__file__).resolve().with_name("fixtures")
# A run stores absolute paths. In the fixtures, this stands for the folder that holds them.
PLACEHOLDER = "/FIXTURES"
LR = 0.02

_USUAL = f"--reward reward.py:parity --prompts-per-step 2 --samples-per-prompt 4 --max-new-tokens 6 --lr {LR}"
_OWN = {
    "full-w8a8": "--model dense --data train.jsonl --eval-data sums.jsonl --system-prompt add.",
    "full-w4a16": "--model dense --data arithmetic --scheme w4a16 --optimizer muon",  # Made on two ranks.
    "lora-w8a8": "--model dense --data train.csv --lora-rank 2 --kl-coef 0.1 --unquantized down_proj",
    "lora-w4a16": "--model moe --data train.jsonl --lora-rank 2 --scheme w4a16 --scale-rule absmax",
    "lora-w4a8": "--model dense --data table.jsonl --lora-rank 1 --scheme w4a8",
}
RUNS = {name: f"{own} {_USUAL}".split() for name, own in _OWN.items()}


def recorded():
    return json.loads((FIXTURES / "recorded.json").read_text())


def replace_in_settings(folder, old, new):
    for path in [*folder.glob("*/qarl.json"), *folder.glob("*/config.toml")]:
        path.write_text(path.read_text().replace(old, new))


def unpack(folder):
    """Copy the fixtures into `folder`, as if they had been made there."""
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    replace_in_settings(folder, PLACEHOLDER, str(folder.resolve()))


def score(policy):
    return policy.logprobs([1, 2, 3], list(range(0, 48, 3))).tolist()


def exported_digests(run, out, format, *flags):
    command("export", run, "--out", out, "--format", format, *flags)
    return tensor_digests(out)
