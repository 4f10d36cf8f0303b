"""Whole runs of models with a recurrent state or a sliding window. Every prompt is longer than the window."""

import json

import pytest
import tiny
import torch
from episodes import agents, worlds
from episodes.test_playing import assert_exact
from learn.bench import Bench
from training.runs import HELD_OUT, outcome, reward, train, write_rows
from training.test_sft import ROWS, transformers_loss

import qarl
from qarl.cli import main
from qarl.model.folder import ModelFolder

RECURRENT = "qwen3_5_text"
OTHERS = [pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3_5_moe_text", "gemma3_text")]
FAMILIES = [RECURRENT, *OTHERS]
KINDS = {
    "lora and kl": {"lora_rank": 2, "kl_coef": 0.1, "objective": "grpo", "updates_per_step": 2},
    "full": {"scheme": "w4a8", "micro_batch_tokens": 30, "recompute_activations": True, "optimizer": "muon"},
}


def tight_cache(path):
    """Room for three states, and for a few responses' pages."""
    config = ModelFolder(path).config
    return {"kv_cache_gib": (4 * config.bytes_per_state + 2**16) / 2**30, "prefill_tokens": 7}


@pytest.mark.parametrize("kind", ["lora and kl", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_is_exact_and_resumes_in_every_bit_with_another_cache(tiny_model, tmp_path, family, kind):
    model, settings = tiny_model(family), KINDS[kind] | {"calibration": "none"}
    whole = train(model, tmp_path / "whole", **settings)
    assert [(row["mismatch/max_abs"], row["weights/flipped"] > 0) for row in whole.metrics] == [(0, True)] * 2
    train(model, tmp_path / "parts", steps=1, **settings)
    train(model, tmp_path / "parts", **settings, **tight_cache(model))
    assert outcome(tmp_path / "parts") == outcome(whole.path)


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_shared_prompts_and_equal_responses_change_no_gradient(tiny_model, family):
    """Alone, each response has a prompt of its own. One response is a single token, and so is never run."""
    packed = Bench(tiny_model(family), scheme="bf16")
    alone = Bench(tiny_model(family), scheme="bf16", backward="float", micro_batch_tokens=1)
    distinct = packed.rollouts((1, 70, 2, 30))
    rollouts = [distinct[index] for index in (0, 1, 1, 2, 3, 0)]
    for bench in (packed, alone):
        assert bench.learner.forward_backward(rollouts, [1.0, -0.5, 2.0, -1.5, 0.7, 0.3])["mismatch/max_abs"] == 0
    for name, parameter in packed.masters.parameters.items():
        expected = alone.masters.parameters[name].grad
        assert (parameter.grad - expected).norm() < 0.03 * expected.norm(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_starts_at_transformers_loss_and_lowers_it(tiny_model, tmp_path, family):
    settings = {"objective": "sft", "scheme": "bf16", "steps": 2, "prompts_per_step": 4, "lr": 3e-3}
    run = qarl.train(model=tiny_model(family), out=tmp_path, data=ROWS[:8], eval_data=ROWS[8:], **settings)
    before, after = (row["eval/held-out/loss"] for row in run.metrics if "eval/held-out/loss" in row)
    with torch.no_grad():
        assert before == pytest.approx(transformers_loss(tiny.make_model(family), ROWS[8:]).item(), abs=0.02)
    assert after < before - 0.3


@pytest.mark.parametrize("family", FAMILIES)
def test_episodes_with_tools_are_exact_however_few_play_at_once(tmp_path, family):
    agent = agents.save(tmp_path, family=family)
    play = {"samples": 3, "max_new_tokens": 12, "temperature": 5, "tools": [worlds.double], "max_turns": 3}
    policy = qarl.load(agent, calibration="none")
    rollouts = policy.generate(["Go.", "Go on."], **play)
    assert_exact(policy, rollouts)
    assert max(len(rollout.episode.turn_lengths) for rollout in rollouts) == 3

    gib = (4 * ModelFolder(agent).config.bytes_per_state + 2**18) / 2**30
    crowded = qarl.load(agent, calibration="none", kv_cache_gib=gib, prefill_tokens=7)
    for ours, theirs in zip(crowded.generate(["Go.", "Go on."], **play), rollouts, strict=True):
        assert ours.token_ids == theirs.token_ids and torch.equal(ours.logprobs, theirs.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_commands_report_no_mismatch_and_a_runs_own_evaluation(tiny_model, tmp_path, capsys, family):
    def figures(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    schemes = figures("mismatch", tiny_model(family), "--max-problems", 2, "--max-new-tokens", 20)["schemes"]
    for name, row in schemes.items():
        assert row["aligned_learner"] == {"max_abs": 0, "kl": 0}
        assert (row["bf16_learner"]["kl"] > 0) == (name != "bf16")

    held_out = write_rows(tmp_path / "held-out.jsonl", HELD_OUT)
    run = train(tiny_model(family), tmp_path / "run", eval_data=held_out, steps=1, reward=reward("every_other"))
    capsys.readouterr()
    [evaluation] = figures("eval", run.path, "--reward", reward("every_other"))["sets"].values()
    assert evaluation["problems"] == len(HELD_OUT)
    logged = [json.loads(line) for line in (run.path / "evaluations/step-000001.jsonl").read_text().splitlines()]
    assert evaluation["length"] == pytest.approx(sum(row["tokens"] for row in logged) / len(logged))
