"""`qarl report`, and what its page holds. test_report_page.py opens the page in a browser."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from run.standin import contents, rollout
from run.written import write_run
from training.runs import HELD_OUT, train

from qarl.cli import main
from qarl.run.report.content import describe_run
from qarl.run.report.curves import MAX_POINTS
from qarl.run.report.responses import cut_into_pieces


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ({}, {"right": 1, "wrong": 1}),
        ({"reward": ["choice"], "reward_weights": [1.0]}, {"right": 1, "wrong": 1}),
        ({"reward": ["own.py:score"]}, {}),
        ({"reward": ["math", "own.py:score"]}, {}),
        ({"reward_weights": [0.5]}, {}),
        ({"overlong_tokens": 4}, {}),
        ({"truncated": "zero"}, {}),
    ],
)
def test_rows_with_no_verdict_are_judged_only_where_the_reward_is_the_graders_own(tmp_path, settings, verdicts):
    rows = [rollout(1, reward=reward) for reward in (1.0, 0.0, None)]
    write_run(tmp_path, [{"step": 1}], rows, **settings)
    counts = describe_run(tmp_path)["samples"][0]["counts"]
    assert {tag: counts[tag] for tag in ("right", "wrong") if tag in counts} == verdicts


def test_the_page_finds_all_that_a_real_run_logs(tiny_model, tmp_path):
    run = train(tiny_model(), tmp_path, steps=1, reward="math", eval_data=HELD_OUT)
    described = describe_run(run.path)
    (evaluation,) = described["evaluations"]
    assert (evaluation["name"], evaluation["problems"], described["has_model"]) == ("held-out", len(HELD_OUT), True)
    for figure in ("before", "after", "gain"):
        assert evaluation[figure]["low"] <= evaluation[figure]["value"] <= evaluation[figure]["high"]
    judged = {}
    for sample in described["samples"]:
        judged[sample["set"], sample["step"]] = sample["counts"]["right"] + sample["counts"]["wrong"]
    assert judged == {(None, 1): 8, ("held-out", 0): 4, ("held-out", 1): 4}


def test_a_long_run_gives_a_bounded_page_that_keeps_a_spike(tmp_path):
    metrics = [{"step": step, "mismatch/max_abs": 3.0 * (step == 777)} for step in range(1, 20_001)]
    rollouts = [rollout(step, group=n // 8, response="x" * 10_000) for step in range(1, 31) for n in range(48)]
    assert main(["report", write_run(tmp_path, metrics, rollouts)]) == 0
    assert (tmp_path / "report.html").stat().st_size < 3_000_000
    run = describe_run(tmp_path)
    points = run["metrics"]["mismatch/max_abs"]["points"]
    assert len(points) <= MAX_POINTS
    assert (max(value for _, _, value in points), points[-1][1]) == (3.0, 20_000)
    assert (run["samples"][0]["step"], run["samples"][-1]["step"]) == (1, 30)


@given(st.text(max_size=30), st.lists(st.tuples(st.integers(0, 35), st.integers(0, 35), st.sampled_from("ab"))))
def test_each_shown_character_has_the_kind_of_its_span(text, spans):
    pieces = cut_into_pieces(text, [{"start": start, "end": end, "kind": kind} for start, end, kind in spans], 10)
    kinds = [next((kind for start, end, kind in spans if start <= at < end), "") for at in range(len(text))]
    expected = list(zip(text, kinds, strict=True))
    shown = [(character, kind) for piece, kind in pieces if kind != "gap" for character in piece]
    assert shown == (expected if len(text) <= 10 else expected[:5] + expected[-5:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "is not a run"),
        (["run", "run/metrics.jsonl"], "is not a run"),
        (["run", "--out", "run/metrics.jsonl"], "is not a qarl report"),
        (["run", "--out", "run"], "is not a qarl report"),
        (["run", "--out", "run/config.toml/page.html"], "cannot write"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    write_run(tmp_path / "run", [{"step": 1, "entropy": 1.0}])
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before
