"""`torchrun -m qarl train` as users start it, and what becomes of it when something goes wrong."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from ranks.launch import finish, free_port, torchrun
from training.runs import SHORT, flags, metrics, outcome, reward, write_rows

pytestmark = pytest.mark.slow
STEPS = 12


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def command(request, tiny_model, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "problems.jsonl")
    usual = {"model": tiny_model(request.param), "data": data, "reward": reward("parity"), "steps": STEPS}
    usual |= {"save_every": 2, "optimizer": "muon", "updates_per_step": 2}
    return lambda out, **changes: ["-m", "qarl", "train", "--json", *flags(**SHORT | usual | changes, out=out)]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    code, output, errors = finish(torchrun(2, *command(out)))
    assert code == 0, errors
    return out, output, errors


dense_only = pytest.mark.parametrize("command", ["llama"], indirect=True)


def wait_for(path, job):
    while not path.exists():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)


def process_of(rank, job):
    return next(child for child in psutil.Process(job.pid).children() if child.environ()["RANK"] == str(rank))


def two_hosts(*commands):
    """Each has a torchrun of its own, which knows nothing of the other's ranks."""
    port = free_port()
    return [torchrun(1, "--nnodes", 2, "--node-rank", n, *each, port=port) for n, each in enumerate(commands)]


def test_one_rank_speaks_for_all(unbroken):
    _, output, errors = unbroken
    assert (json.loads(output)["steps"], json.loads(output)["mismatch"]) == (STEPS, 0)
    assert errors.count(f"step {STEPS}/{STEPS}") == errors.count("Loading ") == 1
    assert "Warning" not in errors


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_job_and_the_same_command_resumes_it(command, unbroken, tmp_path, rank):
    job = torchrun(2, *command(tmp_path))
    wait_for(tmp_path / "rollouts/step-000003.jsonl", job)
    process_of(rank, job).kill()
    code, _, errors = finish(job)
    assert code != 0
    assert "SIGKILL" in errors
    assert len(metrics(tmp_path)) < STEPS
    code, _, errors = finish(torchrun(2, *command(tmp_path)))
    assert code == 0, errors
    assert "Resuming" in errors
    assert outcome(tmp_path) == outcome(unbroken[0])


@dense_only
def test_a_signal_to_one_rank_stops_all_at_a_saved_step(command, tmp_path):
    job = torchrun(2, *command(tmp_path, save_every=0, steps=1000))
    wait_for(tmp_path / "rollouts/step-000003.jsonl", job)
    process_of(1, job).send_signal(signal.SIGTERM)
    _, _, errors = finish(job)
    assert "stopped, with every finished step saved" in errors
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{len(metrics(tmp_path)):06d}"]


@dense_only
def test_two_hosts_fail_together_and_resume_to_the_same_bits_as_one(command, unbroken, tmp_path):
    first, second = two_hosts(command(tmp_path), command(tmp_path))
    wait_for(tmp_path / "rollouts/step-000003.jsonl", first)
    process_of(1, second).kill()
    assert "error: rank 0 lost contact" in finish(first)[2]
    finish(second)
    assert [finish(job)[0] for job in two_hosts(command(tmp_path), command(tmp_path))] == [0, 0]
    assert outcome(tmp_path) == outcome(unbroken[0])


@dense_only
def test_torchrun_restarts_a_job_as_the_manual_sets_it_up(command, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    job = torchrun(2, "--max-restarts", 1, *meeting, *command(tmp_path))
    wait_for(tmp_path / "rollouts/step-000003.jsonl", job)
    process_of(1, job).kill()
    code, _, errors = finish(job)
    assert code == 0, errors
    assert outcome(tmp_path) == outcome(unbroken[0])


@dense_only
def test_bad_input_on_one_host_ends_the_other(command, tmp_path):
    first, second = two_hosts(command(tmp_path / "run"), command(tmp_path / "run", data=tmp_path / "absent.csv"))
    assert "absent.csv" in finish(second)[2]
    assert "lost contact" in finish(first)[2]


def test_what_befalls_one_rank_is_handled_alike_by_all(tiny_model, tmp_path):
    arguments = [tiny_model("qwen3_moe", num_hidden_layers=6), tmp_path]
    code, output, errors = finish(torchrun(2, Path(__file__).with_name("mishaps.py"), *arguments))
    assert code == 0, errors
    assert output.count("all handled") == 2


@dense_only
def test_hosts_with_different_settings_are_refused(command, tmp_path):
    for job in two_hosts(command(tmp_path / "run"), command(tmp_path / "run", seed=1)):
        assert "error: ranks 0 and 1 differ in their --seed" in finish(job)[2]
    assert not (tmp_path / "run").exists()


@dense_only
def test_what_rank_0_refuses_all_ranks_refuse(command, unbroken):
    before = outcome(unbroken[0])
    code, _, errors = finish(torchrun(2, *command(unbroken[0], lr=0.5)))
    assert code != 0
    assert "--lr was 0.001 and is now 0.5" in errors
    assert "lost contact" not in errors
    assert outcome(unbroken[0]) == before


LAST_WORDS = """
import atexit, pathlib
from qarl.distributed.ranks import launched_ranks

@atexit.register
def count_workers():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"[workers: {sum('gloo_runloop' in name for name in names)}]")

with launched_ranks("cpu") as ranks:
    ranks.gather(None)
    count_workers()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads from /proc")
def test_no_thread_of_gloo_is_left_to_abort_the_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(LAST_WORDS)
    code, output, errors = finish(torchrun(2, script))
    assert code == 0, errors
    assert (output.count("[workers: "), output.count("[workers: 0]")) == (4, 2), output
