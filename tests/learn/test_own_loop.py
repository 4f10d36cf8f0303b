"""What a loop of one's own relies on: any loss, masks, advantages for tokens, and saving."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from learn.bench import ADVANTAGES, Bench, assert_same_gradient, logprobs
from training.runs import train

import qarl
from qarl.records import Sequence

PROMPTS = ["What is 1 + 1?", "Name a river."]


def reinforce(logprobs, old_logprobs, rollout_logprobs, advantages, mask):
    return -((logprobs * mask).sum(-1) / mask.sum(-1) * advantages).mean()


def step(learner, number, **keywords):
    rollouts = learner.policy.generate(PROMPTS, samples=4, max_new_tokens=5, seed=number)
    rewards = torch.tensor([sum(each.token_ids) % 3 for each in rollouts]).view(2, 4)
    metrics = learner.forward_backward(rollouts, qarl.group_advantages(rewards).flatten(), **keywords)
    return metrics | learner.optim_step()


def fingerprint(policy):
    [rollout] = policy.generate(PROMPTS[:1], samples=1, max_new_tokens=8, ignore_eos=True)
    return rollout.prompt_ids, rollout.logprobs.tolist()


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_loss_that_averages_over_tokens_has_its_own_gradient_whatever_the_micro_batch(tiny_model, tokens):
    """It ignores the advantages, which are 0, so no response may be skipped."""
    bench, shapes = Bench(tiny_model("qwen3_moe"), micro_batch_tokens=tokens), []

    def token_mean(logprobs, old_logprobs, rollout_logprobs, advantages, mask):
        shapes.append(logprobs.shape)
        assert torch.equal(logprobs, old_logprobs) and torch.equal(logprobs, rollout_logprobs)
        return -(logprobs * mask).sum() / mask.sum(), {"longest": mask.sum(-1).max()}

    rollouts = bench.rollouts()
    loss = -torch.cat([logprobs(bench.model, each) for each in rollouts]).mean()
    expected = bench.gradient_of(loss)
    metrics = bench.update(rollouts, [0.0] * 4, token_mean)
    assert_same_gradient(*bench.gradients, expected)
    assert shapes == [(4, 60)]
    assert (metrics["loss"], metrics["longest"]) == (pytest.approx(loss.item()), 60)
    assert (metrics["mismatch/max_abs"], metrics["tokens/trained"]) == (0, 115)


@pytest.mark.parametrize("settings", [{}, {"learner": "bf16", "scheme": "w4a16"}, {"kl_coef": 5.0}])
def test_tbpo_loss_as_a_function_is_the_objective_tbpo_in_later_updates_too(tiny_model, settings):
    named, given = (Bench(tiny_model(), 2, lr=1e-4, **settings) for _ in range(2))
    rollouts, advantages = named.rollouts((6, 9)) * 3, [1.0, -1, 1, 1, -1, -1]
    ours, theirs = named.update(rollouts, advantages, "tbpo"), given.update(rollouts, advantages, qarl.tbpo_loss)
    for first, second in zip(named.gradients, given.gradients, strict=True):
        assert_same_gradient(first, second)
    assert 0 < ours["band/dropped"] == theirs["band/dropped"]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-2)


@pytest.mark.parametrize("loss", ["grpo", reinforce])
def test_gradients_add_up_until_optim_step(tiny_model, loss):
    bench = Bench(tiny_model())
    rollouts = bench.rollouts()
    losses = [-a * logprobs(bench.model, each).mean() for each, a in zip(rollouts, ADVANTAGES, strict=True)]
    expected = bench.gradient_of(losses[0] + sum(losses[1:]) / 3)
    bench.learner.forward_backward(rollouts[:1], ADVANTAGES[:1], loss)
    bench.learner.forward_backward(rollouts[1:], ADVANTAGES[1:], loss)
    assert bench.learner.optim_step(lr=1e-3)["lr"] == 1e-3
    assert_same_gradient(*bench.gradients, expected)
    before = bench.weights()
    assert bench.learner.optim_step(lr=1e-3)["updates/applied"] == 0
    assert torch.equal(bench.weights(), before)


@pytest.mark.parametrize("form", ["list", "padded"])
@pytest.mark.parametrize("loss", ["grpo", "tbpo", qarl.tbpo_loss])
def test_only_masked_tokens_are_trained_each_by_its_own_advantage(tiny_model, loss, form):
    bench = Bench(tiny_model())
    short, long = bench.rollouts((3, 6))
    mask = torch.tensor([True, False, False, True, True, False])
    # Where a token was not sampled, its log-prob means nothing.
    long = replace(long, mask=mask, logprobs=long.logprobs.where(mask, math.nan))
    advantages = [torch.tensor([1.0, 0, -2]), torch.tensor([0.5, 9, 9, -1, 2, 9])]
    first, second = (-logprobs(bench.model, each) * a for each, a in zip((short, long), advantages, strict=True))
    expected = bench.gradient_of((first.mean() + second[mask].mean()) / 2)
    if form == "padded":
        advantages = torch.nn.utils.rnn.pad_sequence(advantages, batch_first=True)
    metrics = bench.update([short, long], advantages, loss)
    assert_same_gradient(*bench.gradients, expected)
    assert (metrics["mismatch/max_abs"], metrics["tokens/trained"]) == (0, 6)


def test_a_sequence_that_was_not_sampled_is_learned(tiny_model):
    learner, example = qarl.Learner(tiny_model()), Sequence([5, 6], [7, 8, 9])
    before = learner.policy.logprobs([5, 6], [7, 8, 9])
    assert learner.forward_backward([example], [1.0], "grpo")["mismatch/max_abs"] is None
    learner.optim_step(1e-3)
    assert (learner.policy.logprobs([5, 6], [7, 8, 9]) > before).all()


def test_rollouts_of_several_temperatures_are_each_exact_and_the_policy_follows_each_update(tiny_model):
    learner = qarl.Learner(tiny_model(), "w4a8", lr=1e-3)
    for version in range(2):
        rollouts = [learner.policy.generate(PROMPTS[:1], 1, 5, temperature)[0] for temperature in (0.5, 1.3, 0, 0.5)]
        assert {each.version for each in rollouts} == {version}
        assert learner.forward_backward(rollouts, ADVANTAGES)["mismatch/max_abs"] == 0
        assert learner.optim_step()["weights/flipped"] > 0


def test_the_metrics_have_the_keys_of_a_runs_log(tiny_model, tmp_path):
    assert step(qarl.Learner(tiny_model()), 0).keys() <= train(tiny_model(), tmp_path, steps=1).metrics[0].keys()


def raises(*_):
    return 1 / 0


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (raises, r"the objective raises raised ZeroDivisionError.*test_own_loop.py, line \d+"),
        (lambda logprobs, *_: logprobs.sum(-1), r"lambda returned a loss of shape \[4\]"),
        (lambda logprobs, *_: logprobs.sum().detach(), "no gradient"),
        (lambda logprobs, old, *_: old.sum(), "no gradient"),
        (lambda *_: torch.ones((), requires_grad=True), "no gradient"),
        (lambda *_: 0.5, "no gradient"),
        (lambda logprobs, *_: (logprobs.sum(), [1]), "a dict of numbers"),
        (lambda logprobs, *_: (logprobs.sum(), {"ratio": logprobs}), "as the metric ratio"),
        (lambda logprobs: logprobs.sum(), "raised TypeError"),
        ("ppo", "choose tbpo, grpo"),
        ("absent.py:loss", "absent.py"),
    ],
)
def test_a_faulty_loss_is_named_and_adds_no_gradient(tiny_model, loss, message):
    bench = Bench(tiny_model(), micro_batch_tokens=1)
    with pytest.raises(qarl.QarlError, match=message):
        bench.learner.forward_backward(bench.rollouts((2, 3, 4, 5)), ADVANTAGES, loss)
    assert not bench.gradient().any()


@pytest.mark.parametrize("loss", ["grpo", reinforce])
def test_an_interrupted_backward_leaves_no_part_of_a_gradient(tiny_model, monkeypatch, loss):
    bench, backward, calls = Bench(tiny_model(), micro_batch_tokens=1, lr=0), torch.Tensor.backward, []

    def interrupted(tensor):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        backward(tensor)

    monkeypatch.setattr(torch.Tensor, "backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bench.update(bench.rollouts(), loss=loss)
    for _ in range(2):
        bench.update(bench.rollouts(), loss=loss)
    assert torch.equal(*bench.gradients)


def test_gradients_that_are_freed_while_sampling_change_no_bit(tiny_model):
    """A GPU frees them, and so do several ranks."""
    results = []
    for frees in (False, True):
        learner = qarl.Learner(tiny_model(), calibration="none", lr=1e-3, gradient_sync="update")
        learner.state._frees_gradients = frees
        for number in range(2):
            assert step(learner, number)["updates/applied"] == 1
        rollouts = learner.policy.generate(PROMPTS, max_new_tokens=2, samples=1)
        learner.forward_backward(rollouts, [0.0, 0.0])
        assert {parameter.grad is None for parameter in learner.state.masters.parameters.values()} == {frees}
        results.append(fingerprint(learner.policy))
    assert results[0] == results[1]


def test_a_loss_with_no_finite_gradient_is_named_and_skipped(tiny_model, caplog):
    def unstable(logprobs, *_):
        return logprobs.sqrt().mean()

    assert step(qarl.Learner(tiny_model()), 0, loss=unstable)["updates/skipped"] == 1
    assert "the objective unstable has a NaN" in caplog.text


def test_a_model_named_by_a_relative_path_is_found_from_any_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_model().parent)
    learner = qarl.Learner(tiny_model().name, lora_rank=2)
    monkeypatch.chdir(tmp_path)
    assert fingerprint(qarl.Learner(learner.save("saved")).policy) == fingerprint(learner.policy)


def test_bad_arguments_are_refused_by_their_cause(tiny_model):
    bench = Bench(tiny_model())
    rollouts = bench.rollouts((2, 3, 4, 5))
    cases = {
        "flatten": (rollouts, torch.ones(2, 2)),
        "rollout 1: its advantage is NaN": (rollouts, [1, math.nan, 0, 0]),
        r"rollout 0: .*shape \[3\]": (rollouts, [torch.ones(3)] * 4),
        "what `policy.generate` returned": (["text"], [1]),
        "a mask of 1": ([replace(rollouts[0], mask=[True])], [1]),
        "token ids must be": ([Sequence([1], [10**6])], [1]),
    }
    for message, arguments in cases.items():
        with pytest.raises(qarl.QarlError, match=message):
            bench.learner.forward_backward(*arguments)
    for lr in (-1, math.nan, "fast"):
        with pytest.raises(qarl.QarlError, match="lr cannot be"):
            bench.learner.optim_step(lr)
    for rewards in ([1, 0], [[1, 0], [1]], "text"):
        with pytest.raises(qarl.QarlError, match=r"\[groups, samples\]"):
            qarl.group_advantages(rewards)


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "w4a8", "group_size": 16, "system_prompt": "Be brief", "warmup_steps": 4},
        {"scheme": "fp8", "lora_rank": 2, "optimizer": "muon"},
        {"kl_coef": 0.5, "objective": "grpo"},
    ],
)
def test_a_saved_learner_is_the_policy_and_goes_on_in_every_bit(tiny_model, tmp_path, settings):
    learner = qarl.Learner(tiny_model(), lr=1e-2, **settings)
    for number in range(2):
        step(learner, number)
        learner.save(tmp_path / "saved")
        for name in (f"model-note-{number}.safetensors", f"checkpoints/note-{number}"):
            (tmp_path / "saved" / name).write_text("mine")
    assert fingerprint(qarl.load(tmp_path / "saved")) == fingerprint(learner.policy)
    resumed = qarl.Learner(tmp_path / "saved")
    assert step(resumed, 2) == step(learner, 2)
    assert all(map(torch.equal, resumed.state.local_tensors(), learner.state.local_tensors()))
    resumed.save(tmp_path / "saved")
    assert len(list(tmp_path.glob("saved/**/*note-*"))) == 4
    assert len(list(tmp_path.glob("saved/checkpoints/step-*"))) == 1
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").config.model_type == "llama"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_gives_its_own_policy_and_its_optimizers_state(tiny_model, tmp_path, lora_rank):
    run = train(tiny_model(), tmp_path, scheme="w4a16", group_size=16, lora_rank=lora_rank)
    trained = fingerprint(qarl.load(run.path / "model", "w4a16", group_size=16))
    learner = qarl.Learner(run)
    assert fingerprint(qarl.load(run)) == fingerprint(learner.policy) == trained
    assert fingerprint(qarl.load(run, "w8a8")) != trained
    assert {value.item() for name, value in learner.state.tensors().items() if name.endswith(".updates")} == {2}


def test_saving_never_replaces_what_is_not_a_saved_learner_or_what_it_still_needs(tiny_model, tmp_path):
    learner, run = qarl.Learner(tiny_model()), train(tiny_model(), tmp_path / "run", steps=1)
    for folder in (run.path, shutil.copytree(tiny_model(), tmp_path / "model")):
        with pytest.raises(qarl.QarlError, match="other files"):
            learner.save(folder)
    learner.save(tmp_path / "saved")
    with pytest.raises(qarl.QarlError, match="still needs"):
        qarl.Learner(tmp_path / "saved", lora_rank=2).save(tmp_path / "saved")
    with pytest.raises(qarl.QarlError, match="saved learner"):
        train(tiny_model(), tmp_path / "saved")


def test_a_file_that_a_folder_names_is_not_run(tiny_model, tmp_path):
    (tmp_path / "loss.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = qarl.Learner(tiny_model()).save(tmp_path / "saved") / "qarl.json"
    settings = json.loads(record.read_text())["settings"]
    tiny.edit_json(record, settings=settings | {"objective": f"{tmp_path}/loss.py:loss"})
    learner = qarl.Learner(tmp_path / "saved")
    with pytest.raises(qarl.QarlError, match="Give the function again"):
        step(learner, 0)
    assert step(learner, 0, loss=reinforce)["updates/applied"] == 1
    assert not (tmp_path / "ran").exists()
