"""benchmarks/card.sh: its runner, its stand-in peer, and dry runs of its three parts."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny import make_model, transformers_logprobs

triton = pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.card import bench, peer, tune  # noqa: E402
from benchmarks.card.cases import Case, Queue, run_queues  # noqa: E402
from benchmarks.card.peer_model import PeerModel, fused_weights  # noqa: E402
from benchmarks.card.shapes import TINY  # noqa: E402
from qarl.kernels.cuda import tiling  # noqa: E402
from qarl.model.folder import ModelFolder  # noqa: E402

ROOT = Path(__file__).parents[2]
interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="it needs TRITON_INTERPRET=1")
not_again = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter changes nothing here")


@not_again
def test_cases_go_on_past_a_failure_a_crash_and_a_lack_of_memory():
    runs = {
        "failed": partial(int, "x"),
        "crashed": partial(os._exit, 3),
        "out of memory": partial(bytearray, 2**60),
        "ok": partial(dict, figure=7),
    }
    queue = Queue([Case(name, run) for name, run in runs.items()])
    results = list(run_queues([queue], 60, time.time() + 240))
    assert [(result["name"], result["status"]) for result in results] == [(name, name) for name in runs]
    assert "ValueError" in results[0]["error"] and "code 3" in results[1]["error"] and results[3]["figure"] == 7


@not_again
@pytest.mark.parametrize(("per_case", "in_all", "status"), [(0.2, 240, "timed out"), (240, 0.2, "not reached")])
def test_a_case_that_hangs_is_stopped_by_its_own_limit_or_the_deadline(per_case, in_all, status):
    hang = Case("hang", partial(time.sleep, 3600))
    results = run_queues([Queue([hang, hang])], per_case, time.time() + in_all)
    assert [result["status"] for result in results] == [status, status]


@not_again
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
@torch.no_grad()
def test_the_peer_samples_from_the_model_that_transformers_computes(tiny_model, family):
    folder = ModelFolder(tiny_model(family))
    torch.manual_seed(0)
    sequences = peer.Sequences(PeerModel(folder.config, fused_weights(folder)), batch=4, length=9)
    sequences.prefill(torch.tensor([[3, 4, 5, 6], [9, 8, 7, 6]]))
    for window in range(5, 10):
        sequences.step(window)
    oracle = make_model(family)
    for tokens, logprobs in zip(sequences.tokens.tolist(), sequences.logprobs, strict=True):
        expected = transformers_logprobs(oracle, tokens[:4], tokens[4:])
        assert torch.allclose(logprobs[4:], expected, atol=1e-4)


@interpreted
def test_the_benchmarks_first_cases_give_the_three_ratios():
    [queue] = bench.queues(TINY)
    results = [{"name": case.name, "status": "ok"} | case.run() for case in queue.cases[:6]]
    ratios = [float(line.split("|")[2]) for line in bench.summary(results, TINY)[-3:]]
    seconds = [result["seconds"] for result in results]
    assert ratios == pytest.approx([seconds[index] / seconds[index + 3] for index in range(3)], abs=0.006)


@interpreted
def test_tuning_fails_a_tile_that_changes_a_bit(monkeypatch):
    class Dishonest:
        tiles = tiling.GEMM_TILES[:2]

        def calls(self, kernels, sizes):
            yield "same", lambda: torch.zeros(2)
            yield "signed", lambda: torch.zeros(2) * (-1 if tiling._forced is self.tiles[1] else 1)

    result = tune.try_tiles(Dishonest(), TINY)
    assert (result["status"], result["error"]) == ("failed", "at signed, the tiles give different bits")


@not_again
@pytest.mark.slow
@pytest.mark.parametrize("part", ["test", "tune", "bench"])
def test_each_part_runs_dry(tmp_path, part):
    command = ["sh", ROOT / "benchmarks/card.sh", part, tmp_path, "--dry-run"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    _, *results = map(json.loads, (tmp_path / f"{part}.jsonl").read_text().splitlines())
    assert {result["status"] for result in results} - {"skipped"} == {"ok"}
    assert (tmp_path / f"{part}.md").read_text() in done.stdout
