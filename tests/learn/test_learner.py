"""`qarl.Learner`'s updates on a tiny model. Expected gradients come from losses written out here."""

import math
from dataclasses import replace

import pytest
import torch
from learn.bench import ADVANTAGES, LENGTHS, NO_BAND, Bench, assert_same_gradient, logprobs
from tiny import random_ids

from qarl import group_advantages
from qarl.learn.objectives import OBJECTIVES
from qarl.model.transformer import Transformer


@pytest.fixture
def bench(tiny_model):
    return lambda family="llama", **settings: Bench(tiny_model(family), **settings)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_gradient_is_the_objectives_whatever_the_micro_batch_size(bench, objective):
    """On the first update every ratio is 1, so objectives differ only in how they weight a response."""
    lengths, advantages = (*LENGTHS, 7, 9), (*ADVANTAGES, 0.0, 0.0)
    expected = None
    for tokens in (1, 70, 1000):
        step = bench("granitemoe", objective=objective, micro_batch_tokens=tokens)
        rollouts = step.rollouts(lengths)
        if expected is None:
            loss = 0
            for rollout, length, advantage in zip(rollouts, lengths, advantages, strict=True):
                divisors = dict.fromkeys(["dapo", "cispo", "sft"], sum(lengths)) | {"dr-grpo": 6 * 64}
                divisor = divisors.get(objective, 6 * length)
                advantage = max(advantage, 0) if objective == "positive-only" else advantage
                loss -= advantage * logprobs(step.model, rollout).sum() / divisor
            expected = step.gradient_of(loss)
        metrics = step.update(rollouts, advantages)
        assert_same_gradient(*step.gradients, expected)
        assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=0.01)
        assert (metrics["mismatch/max_abs"], metrics["mismatch/kl"], metrics["band/dropped"]) == (0, 0, 0)


def test_the_end_token_is_trained_although_it_also_pads(bench):
    step = bench(lr=1e-3)
    [rollout] = step.rollouts([1])
    assert rollout.token_ids == [step.folder.tokenizer.pad_token_id]
    assert step.update([rollout], [1.0])["tokens/trained"] == 1
    assert logprobs(step.model, rollout) > rollout.logprobs + 1


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_after_a_step_the_model_is_a_fresh_quantization_of_the_masters(bench, optimizer):
    step = bench("qwen3_moe", scheme="w4a16", optimizer=optimizer, lr=1e-2, updates_per_step=2, **NO_BAND)
    for _ in range(2):
        metrics = step.update(rollouts := step.rollouts((2, 3, 4, 5)))
        assert (metrics["mismatch/max_abs"], metrics["updates/applied"]) == (0, 2)
        assert 0 < metrics["weights/flipped"] < 1
        fresh = step.freshly_quantized()
        assert torch.equal(logprobs(step.model, rollouts[3]), logprobs(fresh, rollouts[3]))


def test_all_equal_groups_give_no_update_and_finite_metrics(bench):
    step = bench(lr=1e-2, weight_decay=0.5)
    before = step.weights()
    metrics = step.update(step.rollouts(), group_advantages(torch.full((2, 2), 0.35)).flatten())
    assert torch.equal(step.weights(), before)
    assert (metrics["updates/applied"], metrics["grad_norm"], metrics["mismatch/max_abs"]) == (0, 0, None)
    assert all(value is None or math.isfinite(value) for value in metrics.values())


def test_a_response_without_a_reward_is_not_trained(bench):
    step = bench()
    rollouts = step.rollouts((2, 3, 4))
    expected = step.gradient_of(logprobs(step.model, rollouts[2]).mean() - logprobs(step.model, rollouts[0]).mean())
    metrics = step.update(rollouts, group_advantages(torch.tensor([[1, math.nan, 0]]))[0])
    assert metrics["tokens/trained"] == 6
    assert_same_gradient(*step.gradients, expected * 0.5**0.5 / 3)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_gradient_that_is_not_finite_is_skipped_and_counted(bench, monkeypatch, where):
    step = bench(lr=1e-2)
    rollouts, before = step.rollouts(), step.weights()
    with monkeypatch.context() as patch:
        if where == "forward":
            patch.setattr(step.model, "norm", replace(step.model.norm, weight=step.model.norm.weight * math.nan))
        else:
            patch.setattr(step.kernels.gradients, "score", lambda grad, logits, *_: logits * math.inf)
        metrics = step.update(rollouts)
    assert (metrics["updates/skipped"], metrics["updates/applied"], metrics["grad_norm"]) == (1, 0, None)
    assert torch.equal(step.weights(), before)
    assert step.update(rollouts)["updates/applied"] == 1
    assert step.weights().isfinite().all()


@pytest.mark.parametrize("tokens", [1, 1000])
def test_the_band_drops_the_responses_that_the_first_update_moved_too_far(bench, tokens):
    """The second update repeats the first's responses. One went up and one down; each returns with either sign."""
    first, step = (bench(lr=1e-4, updates_per_step=updates, micro_batch_tokens=tokens) for updates in (1, 2))
    up, down = step.rollouts((6, 9))
    first.update([up, up, down, down], [1.0, 1, -1, -1])
    ratios = [(logprobs(first.model, each) - each.logprobs).mean().exp() for each in (up, down)]
    assert ratios[0] > 1.01 and ratios[1] < 0.99

    metrics = step.update([up, up, down, down] * 2, [1.0, 1, -1, -1, 1, -1, 1, -1])
    assert (metrics["band/dropped"], metrics["band/dropped_later"], metrics["mismatch/max_abs"]) == (3 / 8, 3 / 4, 0)
    assert_same_gradient(step.gradients[1], first.gradient_of(-ratios[1] / 4))


def test_an_update_with_nothing_to_learn_leaves_the_next_as_the_first(bench):
    step = bench(lr=1e-2, updates_per_step=7)
    metrics = step.update(step.rollouts(), [0.0, 0, 1, 0])
    assert (metrics["updates/applied"], metrics["mismatch/max_abs"], metrics["band/dropped"]) == (1, 0, 0)


WEIGHTS = {
    ("tbpo", "none"): lambda gap: gap.mean().exp().clamp(0.5, 2),
    ("grpo", "none"): lambda gap: 1,
    ("grpo", "tis"): lambda gap: gap.exp().clamp(max=2),
    ("grpo", "seq-tis"): lambda gap: gap.sum().exp().clamp(max=2),
}


@pytest.mark.parametrize(("objective", "correction"), WEIGHTS)
def test_a_bf16_learner_recomputes_old_logprobs_and_weights_the_gap(bench, caplog, objective, correction):
    """At a learning rate of 0, the second update's ratios are 1 only if its old log-probs are the learner's own."""
    step = bench(scheme="w4a8", learner="bf16", objective=objective, correction=correction, lr=0, updates_per_step=2)
    rollouts, losses, gaps = step.rollouts((2, 3, 4, 5)), [], []
    for rollout, advantage in zip(rollouts, ADVANTAGES, strict=True):
        own = logprobs(step.model, rollout)
        gaps.append(own.detach() - rollout.logprobs)
        losses.append(-advantage * (WEIGHTS[objective, correction](gaps[-1]) * own).mean() / 2)
    expected = [step.gradient_of(sum(losses[:2])), step.gradient_of(sum(losses[2:]))]

    metrics, gap = step.update(rollouts), torch.cat(gaps[:2])
    for ours, gradient in zip(step.gradients, expected, strict=True):
        assert_same_gradient(ours, gradient)
    assert metrics["band/dropped"] == 0
    assert metrics["mismatch/max_abs"] == pytest.approx(gap.abs().max().item()) and gap.abs().max() > 0.1
    assert metrics["mismatch/kl"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-4)
    assert not caplog.records


def test_old_logprobs_are_those_from_before_the_first_update(bench):
    first, step = (bench(scheme="w4a8", learner="bf16", lr=1e-3, updates_per_step=n, **NO_BAND) for n in (1, 2))
    rollout = step.rollouts([9])[0]
    old = logprobs(first.model, rollout).detach()
    first.update([rollout], [1.0])
    step.update([rollout] * 2, [1.0, 1])
    loss = -(old - rollout.logprobs).mean().exp() * (logprobs(first.model, rollout) - old).mean().exp()
    assert loss < -1.5
    assert_same_gradient(step.gradients[1], first.gradient_of(loss))


def test_an_unexpected_mismatch_warns_once_and_is_corrected(bench, caplog):
    exact, step = bench(lr=0, updates_per_step=2), bench(lr=0, updates_per_step=2)
    rollouts = exact.rollouts((2, 3, 4, 5))
    exact.update(rollouts)
    assert not caplog.records
    for _ in range(2):
        shifted = [replace(each, logprobs=each.logprobs - 0.25) for each in step.rollouts((2, 3, 4, 5))]
        metrics = step.update(shifted)
    assert (metrics["mismatch/max_abs"], metrics["band/dropped"]) == (pytest.approx(0.25, abs=1e-5), 0)
    assert len(caplog.records) == 1 and "0.25" in caplog.text
    for ours, gradient in zip(step.gradients, exact.gradients * 2, strict=True):
        assert_same_gradient(ours, gradient * math.exp(0.25))


def test_an_exact_sampler_saves_the_pass_for_old_logprobs(bench, monkeypatch):
    step = bench(updates_per_step=2, **NO_BAND)
    rollouts, forwards, forward = step.rollouts(), [], Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda *arguments: forwards.append(1) or forward(*arguments))
    step.update(rollouts)
    assert len(forwards) == 2


def test_the_kl_penalty_pulls_towards_the_starting_model(bench):
    step = bench(kl_coef=0.3, lr=1e-3)
    rollouts = step.rollouts((4, 9))
    assert step.update(rollouts, [0.0, 0])["grad_norm"] == 0
    step.update(rollouts, [1.0, -1])

    rollouts = step.rollouts((4, 9))
    gaps = [logprobs(step.reference, each).detach() - logprobs(step.model, each) for each in rollouts]
    expected = step.gradient_of(sum(0.3 * (gap.exp() - gap - 1).mean() for gap in gaps) / 2)
    step.update(rollouts, [0.0, 0])
    assert_same_gradient(step.gradients[-1], expected)


def test_a_step_learns_where_the_caller_has_turned_gradients_off(bench):
    step = bench()
    with torch.no_grad():
        assert step.update(step.rollouts())["grad_norm"] > 0


@pytest.mark.parametrize(
    ("band", "lr", "least", "most"), [("fixed", 1e-5, 0.3, 1), ("auto", 1e-5, 0, 0.15), ("auto", 3e-2, 0.3, 1)]
)
def test_the_auto_band_passes_rounding_noise_and_stops_a_policy_that_moved(bench, band, lr, least, most):
    step = bench(tbpo_band=band, lr=lr, updates_per_step=4)
    rollouts = step.learner.policy.generate([random_ids(4, seed) for seed in range(16)], 4, 8)
    metrics = step.update(rollouts, [1.0, -1] * 32)
    assert metrics["weights/flipped"] > 0
    assert least <= metrics["band/dropped_later"] <= most
