import os
import select
import signal
import subprocess
import sys

import pytest

from qarl.rewards.formulas import Comparison, load_comparer
from qarl.rewards.workers import Workers, default_size


def start(tmp_path, source):
    (tmp_path / "script.py").write_text(source)
    command = [sys.executable, "-u", tmp_path / "script.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


@pytest.mark.parametrize(
    ("cores", "ranks", "size"),
    [(1, None, 1), (6, None, 6), (64, None, 8), (16, 4, 4), (7, 2, 3), (2, 4, 1)],
)
def test_the_ranks_of_a_host_divide_its_cores_among_their_workers(monkeypatch, cores, ranks, size):
    monkeypatch.setattr("qarl.rewards.workers.usable_cores", lambda: cores)
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": str(ranks)} if ranks else {})
    assert default_size() == size


def test_a_script_without_a_main_guard_runs_once_and_exits_cleanly(tmp_path):
    source = r"""
from qarl import grade
from qarl.records import Problem, Rollout
from qarl.rewards.settings import RewardSettings
from qarl.rewards.rewarder import Rewarder
def reward(completions):
    print("noise")
    return [2]
never_closed = Rewarder(RewardSettings(reward=reward))
pending = never_closed.submit([Problem("", None)], [Rollout([], [], None, "", True)])
print(grade("$\\sqrt{4}$", "2"), never_closed.collect([pending]).total)
"""
    script = start(tmp_path, source)
    assert script.communicate(timeout=120) == ("True [2.0]\n", "noise\n")
    assert script.returncode == 0


def test_grading_does_not_import_torch():
    def load():
        import qarl.rewards.grade
        import qarl.rewards.rewarder  # noqa: F401

        compare = load_comparer()
        return lambda: (compare(Comparison("2x", "x + x")), "torch" in sys.modules)

    workers = Workers(load, 1)
    assert workers.call(seconds=60) == (True, False)
    workers.close()


def test_a_busy_worker_and_its_children_end_when_the_parent_is_killed(tmp_path):
    source = """
import subprocess
from qarl.rewards.workers import Workers
def spin():
    subprocess.Popen(["sleep", "100"])
    print("spinning", flush=True)
    return 9 ** 9 ** 9
Workers(lambda: spin, 1).call(seconds=100)
"""
    with start(tmp_path, source) as script:
        assert script.stderr.readline() == "spinning\n"
        script.kill()
        # Every descendant holds standard error open, so it closes only once all have ended.
        assert select.select([script.stderr], [], [], 30)[0]
        assert script.stderr.read() == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_to_the_whole_job_spare_a_worker_from_its_start_on(tmp_path, number):
    source = f"""
import os, signal, time
from qarl.rewards.workers import Workers
signal.signal({number}, lambda *_: None)
def work():
    os.kill(os.getpid(), {number})
    time.sleep(0.1)
    return "done"
first = Workers(lambda: int, 1)
first.call(seconds=60)
print("ready")
result = Workers(lambda: work, 1).call(seconds=60)
signal.signal({number}, signal.SIG_IGN)
print(result)
"""
    with start(tmp_path, source) as script:
        assert script.stdout.readline() == "ready\n"
        while not select.select([script.stdout], [], [], 0.005)[0]:
            os.killpg(script.pid, number)
        assert script.communicate(timeout=60) == ("done\n", "")
