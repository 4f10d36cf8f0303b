import json
import sys
from pathlib import Path

import pytest
from ranks.launch import train_on
from training.runs import PROBLEMS, reward

from benchmarks import scaling
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder
from qarl.training.memory import GIB, settle_gradient_sync
from qarl.training.recipes import resolve
from qarl.training.traffic import traffic

ROOT = Path(__file__).parents[2]


def test_the_manual_has_the_estimators_peaks_and_the_papers_models_fit_the_cards_that_it_names():
    rows = [row.split("|") for row in scaling.calculated().splitlines()[2:]]
    for first in range(0, len(rows), len(scaling.GPUS)):
        peaks = [row[5] for row in rows[first : first + len(scaling.GPUS)]]
        assert "|".join(["", rows[first][1], *peaks, ""]) in (ROOT / "docs/gpu.md").read_text()
    assert [float(row[5]) < 79 for row in rows if row[2] == " 8 "] == [True, True, True, False]
    assert [float(row[5]) < 79 for row in rows if row[2] == " 16 "] == [True] * 4


@pytest.mark.parametrize(
    ("changes", "gib", "expected"),
    [
        ({}, 140, "update"),
        ({}, 48, "micro-batch"),
        ({"lora_rank": 16}, 48, "update"),
        ({"backward": "float"}, 140, "micro-batch"),
        ({"gradient_sync": "update"}, 48, "update"),
    ],
    ids=str,
)
def test_gradients_are_summed_once_where_there_is_room(changes, gib, expected):
    config = read_config(json.loads((ROOT / "benchmarks/paper_models.json").read_text())["Qwen/Qwen3-8B-Base"])
    settled = settle_gradient_sync(config, resolve("qwen3-8b-base", changes), 2048, 8, True, gib * GIB)
    assert settled.update.gradient_sync == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
def test_ranks_send_what_is_estimated_so_codes_travel_and_masters_do_not(tiny_model, tmp_path):
    model = tiny_model("qwen3_moe", hidden_size=384, moe_intermediate_size=384, num_experts=6)
    usual = {"model": model, "data": PROBLEMS, "reward": reward("every_other"), "steps": 2, "max_new_tokens": 1}
    # With no learning rate, no response leaves the band, so every update has a gradient.
    usual |= {"prompts_per_step": 2, "samples_per_prompt": 4, "lr": 0.0}
    cases = [{"scheme": "w4a16"}, {"updates_per_step": 2}, {"lora_rank": 8}, {"learner": "bf16"}]
    # Each response is a micro-batch of its own, and yet the gradient travels once.
    cases.append({"micro_batch_tokens": 1, "gradient_sync": "update"})
    runs = [usual | case | {"out": tmp_path / str(index)} for index, case in enumerate(cases)]
    train_on(2, runs)
    for run in runs:
        first, second = map(int, (run["out"] / "written-by-1").read_text().split())
        expected = traffic(ModelFolder(model).config, resolve(None, run), 20, 2, on_cpus=True)
        assert second - first == pytest.approx(sum(expected.values()), rel=0.02), run
