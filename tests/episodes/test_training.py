"""Episodes in `train` and `eval`."""

import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from episodes import worlds
from ranks.launch import train_on
from training.runs import SHORT, metrics, outcome, responses, write_rows

import qarl
from qarl.cli import main
from qarl.data.tasks import products, treasure_hunts
from qarl.episodes.bundled import TreasureHunt, calculator, states_answer

WORLDS = Path(worlds.__file__)
GAMES = [{"prompt": f"Game {number}", "start": number} for number in range(4)]
PARITY = SHORT | {"data": GAMES, "environment": f"{WORLDS}:Parity", "max_turns": 3, "calibration": "none"}


def test_a_run_is_exact_counts_only_sampled_tokens_and_resumes_in_every_bit(agent, tmp_path, caplog):
    file = Path(shutil.copy(WORLDS, tmp_path))
    settings = PARITY | {"model": agent, "environment": f"{file}:Parity", "log_tokens": True, "updates_per_step": 2}
    whole = qarl.train(**settings, out=tmp_path / "whole")
    for row in whole.metrics:
        rows = responses(whole.path, row["step"])
        lengths = [sum(each["mask"]) for each in rows]
        assert all(length <= 18 < len(each["token_ids"]) for length, each in zip(lengths, rows, strict=True))
        assert (row["mismatch/max_abs"], row["updates/applied"] > 0) == (0, True)
        assert (row["tokens/generated"], row["response/length"]) == (sum(lengths), fmean(lengths))
        assert row["tokens/trained"] == sum(each["tokens"] for each in rows if each["advantage"])
        assert (row["episode/turns"], row["episode/calls"], row["episode/failed_calls"]) == (3, 24, 0)
    documented = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    assert all(f"`{key}`" in documented for key in whole.metrics[0] if key.startswith("episode/"))

    qarl.train(**settings | {"steps": 1}, out=tmp_path / "parts")
    file.write_text(file.read_text() + "# An edit\n")
    qarl.train(**settings, out=tmp_path / "parts")
    assert outcome(tmp_path / "parts") == outcome(whole.path)
    assert f"{file} has changed" in caplog.text
    with pytest.raises(qarl.QarlError, match="--max-turns was 3"):
        qarl.train(**settings | {"max_turns": 2}, out=whole.path)


def test_score_centering_gets_every_turns_likeliest_tokens(agent):
    settings = {"learner": "bf16", "objective": "grpo", "correction": "score-centering", "calibration": "none"}
    learner = qarl.Learner(agent, **settings)
    rollouts = learner.policy.generate(GAMES[:1], 2, 6, 0.1, environment=PARITY["environment"], max_turns=3)
    for rollout in rollouts:
        is_sampled = rollout.top.token_ids == torch.tensor(rollout.token_ids)[:, None]
        found = is_sampled.any(1) & torch.tensor(rollout.mask)
        assert found[:6].any() and found[-6:].any()
        torch.testing.assert_close((rollout.top.logprobs * is_sampled).sum(1)[found], rollout.logprobs[found])
    learner.forward_backward(rollouts, [1.0, -1.0])
    assert learner.optim_step()["updates/applied"] == 1


def test_holding_out_drops_no_game_for_sharing_its_prompt(agent, tmp_path):
    data = [game | {"start": start} for game in GAMES[:2] for start in range(3)]
    settings = PARITY | {"data": data, "eval_data": "held-out", "steps": 1, "max_turns": 1, "samples_per_prompt": 2}
    run = qarl.train(**settings | {"prompts_per_step": 3}, model=agent, out=tmp_path)
    assert run.metrics[-1]["eval/held-out/problems"] == 3
    assert len({row["row_hash"] for row in responses(run.path)}) == 3


def test_a_trl_environment_rewards_itself_and_rewards_see_its_state(agent, tmp_path):
    settings = PARITY | {"environment": f"{WORLDS}:Counter", "reward": worlds.minus_total, "reward_weights": [0.5]}
    run = qarl.train(**settings | {"steps": 1}, model=agent, out=tmp_path)
    rows = responses(run.path)
    for row in rows:
        start = int(row["prompt"][-1])
        results = [message["content"] for message in row["messages"] if message["role"] == "tool"]
        totals = [start, *map(int, filter(str.isdigit, results))]
        assert row["messages"][0]["content"] == f"Game {start} From {start}."
        assert row["scores"] == {"environment": totals[-1], "minus_total": -totals[-1]}
        assert row["reward"] == totals[-1] / 2
    assert run.metrics[0]["episode/calls"] == sum(row["calls"] for row in rows) > 0


def test_a_reward_of_environments_is_refused_at_the_start_if_there_are_none(tmp_path):
    reward = f"{WORLDS}:minus_total"
    with pytest.raises(qarl.QarlError, match=r"takes `environments`.*Give --environment"):
        qarl.train(model="never loaded", data=GAMES, reward=reward, out=tmp_path / "run")


def test_failed_episodes_are_counted_and_lose_no_step(agent, tmp_path):
    data = [{"prompt": f"Go {fault}", "fault": fault, "answer": "A"} for fault in ("reset", "exit", "none")]
    settings = PARITY | {"data": data, "environment": None, "prompts_per_step": 1, "steps": 3, "reward": "choice"}
    run = qarl.train(**settings, environment_factory=worlds.Faulty, truncated="zero", model=agent, out=tmp_path)
    assert sorted(row["episode/failures"] for row in run.metrics) == [0, 4, 4]
    for row in responses(run.path):
        assert (row["reward"] is None) == (row["failure"] is not None) == (row["prompt"] != "Go none")


@pytest.mark.slow
def test_an_environment_that_always_fails_ends_the_run_with_its_reason(agent, tmp_path):
    settings = PARITY | {"data": [{"prompt": "Go", "fault": "raise"}], "environment": worlds.Faulty, "steps": 5}
    with pytest.raises(qarl.QarlError, match=r"(?s)every episode failed.*RuntimeError: broken"):
        qarl.train(**settings, model=agent, out=tmp_path)


@pytest.mark.slow
def test_eval_plays_a_runs_episodes_only_when_their_code_is_named(agent, tmp_path, capsys):
    data = str(write_rows(tmp_path / "games.jsonl", [game | {"prompt": "Play."} for game in GAMES]))
    run = qarl.train(**PARITY | {"steps": 1}, model=agent, eval_data=data, out=tmp_path / "run")
    assert main(["eval", str(run.path)]) == 2
    assert "never run unasked" in capsys.readouterr().err
    assert main(["eval", str(run.path), "--environment", PARITY["environment"], "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)["sets"]["games"]
    assert (figures["problems"], figures["turns"], figures["calls"]) == (4, 3, 12)
    assert "eval/games/gain" in run.metrics[-1]
    assert figures["reward"]["mean"] == run.metrics[-1]["eval/games/reward"]


@pytest.mark.slow
def test_two_ranks_play_the_episodes_of_one(agent, tmp_path):
    settings = PARITY | {"model": agent, "steps": 1, "eval_data": GAMES[:1]}
    train_on(2, [settings | {"out": tmp_path / "two"}])
    qarl.train(**settings, out=tmp_path / "one")
    assert responses(tmp_path / "two") == responses(tmp_path / "one")
    assert metrics(tmp_path / "two")[-1]["mismatch/max_abs"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["treasure-hunt", "calculator"])
def test_a_bundled_recipe_plays_its_episodes(recipe, agent, tmp_path):
    run = qarl.train(recipe, model=agent, out=tmp_path, steps=1, prompts_per_step=1, eval_data=[])
    assert run.metrics[0]["episode/calls"] > 0
    assert run.metrics[0]["episode/failures"] == run.metrics[0]["reward/failures"] == 0


def test_vllm_refuses_episodes_at_the_start(tmp_path):
    with pytest.raises(qarl.QarlError, match="cannot play episodes"):
        qarl.train(**PARITY, model="any", out=tmp_path, sampler="vllm", vllm_url="http://localhost:1")


def test_a_hunt_is_won_only_by_following_its_clues_and_held_out_places_are_new():
    def places(rows):
        return {place for row in rows for place in row["extra_info"]["trail"] + row["extra_info"]["decoys"]}

    assert not places(treasure_hunts(held_out=True)) & places(treasure_hunts(held_out=False))
    [row, *_] = treasure_hunts(held_out=True)
    trail, decoys = row["extra_info"]["trail"], row["extra_info"]["decoys"]
    game = TreasureHunt()
    game.reset(**row)
    steps = [game.step(f"The {place.title()}.") for place in trail]
    assert trail[1] in steps[0]["observations"][0]["content"]
    assert ([step["done"] for step in steps], sum(step["reward"] for step in steps)) == ([False, False, True], 1)
    game.reset(**row)
    assert game.step(f"{trail[0]} or {decoys[0]}") == {"observations": [], "reward": 0, "done": True}


def test_the_calculator_solves_its_recipes_problems_and_runs_no_code():
    def pairs(rows):
        return {frozenset(re.findall(r"\d+", row["prompt"])) for row in rows}

    assert not pairs(products(held_out=True)) & pairs(products(held_out=False))
    for row in products(held_out=True):
        each, count = re.findall(r"\d+", row["prompt"])
        product = calculator(f"{each} * {count}")
        assert states_answer(f"There are {product:,} in {count} bags.", row["answer"])["acc"] == 1
        assert states_answer(f"{product} or {product + 1}", row["answer"])["acc"] == 0
    with pytest.raises(ValueError, match="two whole numbers"):
        calculator("len('a')")
