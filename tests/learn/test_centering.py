"""Score centering, against sums over the whole vocabulary in float64."""

from dataclasses import replace

import pytest
import torch
from learn.bench import Bench, assert_same_gradient
from tiny import make_model, random_ids
from training.runs import train

from qarl import QarlError
from qarl.learn import centering
from qarl.learn.examples import Example
from qarl.learn.losses import Responses, compute_losses
from qarl.learn.objectives import OBJECTIVES
from qarl.records import TopLogprobs
from qarl.training.settings import TrainSettings

CENTERED = {"objective": "grpo", "correction": "score-centering", "calibration": "none"}
MISMATCHED = CENTERED | {"scheme": "w4a8", "learner": "bf16"}
TEMPERATURE = 0.6


def modelled_sampler(top, learner):
    """The sampler's own probabilities for its likeliest tokens. The others share what is left as the learner's do."""
    probabilities = top.logprobs.double().exp()
    tail = learner.detach().exp().scatter(1, top.token_ids, 0.0)
    tail = tail / tail.sum(1, keepdim=True).clamp(min=1e-300) * (1 - probabilities.sum(1, keepdim=True))
    return tail.scatter(1, top.token_ids, probabilities)


def distributions(k, mismatch=1.0, rows=5, vocab_size=12):
    logits, noise = torch.randn(2, rows, vocab_size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sampler = (2 * logits + mismatch * noise).log_softmax(1)
    logprobs, token_ids = sampler.topk(k)
    return (2 * logits).requires_grad_(), sampler, TopLogprobs(token_ids, logprobs)


def expected_score(top, learner):
    example = Example([], [], torch.ones(len(learner)), torch.ones(()), top=top)
    return centering.expected_score(example, learner.gather(1, top.token_ids))


@pytest.mark.parametrize("k", [1, 4, 12])
def test_its_gradient_is_the_mean_gradient_under_the_sampler(k):
    logits, _, top = distributions(k)
    learner = logits.log_softmax(1)
    [gradient] = torch.autograd.grad(expected_score(top, learner).sum(), logits)
    torch.testing.assert_close(gradient, modelled_sampler(top, learner) - learner.detach().exp(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("k", [1, 4, 12])
def test_it_is_zero_for_an_exact_sampler(k):
    logits, _, top = distributions(k, mismatch=0.0)
    assert expected_score(top, logits.log_softmax(1)).count_nonzero() == 0


@pytest.mark.parametrize("objective", [name for name in OBJECTIVES if name not in ("tbpo", "sft")])
def test_a_constant_reward_moves_the_learner_only_without_it(objective):
    """Every response of one token, weighted by the sampler's chance of it."""
    logits, sampler, top = distributions(k=12, rows=1)
    learner = logits.log_softmax(1)
    mask = torch.ones(12, 1, dtype=torch.bool)
    plain = Responses(learner.T, learner.T, sampler.T, torch.ones(12), mask)
    drifts = []
    for responses in (plain, replace(plain, expected_scores=expected_score(top, learner).expand(12, 1))):
        loss = compute_losses(OBJECTIVES[objective], responses).loss @ sampler[0].exp()
        drifts.append(torch.autograd.grad(loss, logits, retain_graph=True)[0].norm())
    assert drifts[0] > 0.05 and drifts[1] < 1e-12


def test_a_token_that_the_band_clips_is_not_centered():
    logprobs = torch.tensor([[0.5, 0.1]])
    scores = torch.zeros(1, 2, requires_grad=True)
    zeros = torch.zeros(1, 2)
    responses = Responses(logprobs, zeros, zeros, torch.ones(1), zeros == 0, expected_scores=scores)
    compute_losses(OBJECTIVES["grpo"], responses).loss.backward()
    assert scores.grad.tolist() == [[0, 0.5]]


def sampled(step):
    return step.learner.policy.generate([random_ids(5, seed) for seed in range(2)], 2, 6, TEMPERATURE)


def all_logprobs(model, rollout):
    logits = model(torch.tensor([rollout.prompt_ids + rollout.token_ids])).logits
    return (logits[0, len(rollout.prompt_ids) - 1 : -1] / TEMPERATURE).log_softmax(1)


def centering_gradient(step, rollouts, advantages):
    """What centering adds to GRPO's gradient, by transformers in float64."""
    model = make_model("llama").double()
    loss = 0
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        learner = all_logprobs(model, rollout)
        loss += advantage * (modelled_sampler(rollout.top, learner) * learner).sum(1).mean() / len(rollouts)
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, [parameters[name] for name in step.masters.parameters])
    return torch.cat([gradient.flatten() for gradient in gradients]).float()


@pytest.mark.parametrize(
    "settings", [{"micro_batch_tokens": 1}, {"recompute_activations": True}, {"backward": "float"}]
)
def test_the_learner_adds_the_float64_gradient_whatever_the_batches(tiny_model, monkeypatch, settings):
    monkeypatch.setattr(centering, "LOGITS_PER_CHUNK", 4 * 269)
    step = Bench(tiny_model(), **MISMATCHED, **settings, lr=0)
    plain = Bench(tiny_model(), **MISMATCHED | {"correction": "none"}, **settings, lr=0)
    rollouts = sampled(step)
    rollouts.insert(1, rollouts[0])
    advantages = [1.0, 0.5, -2, 0, 1.5]
    for each in (step, plain):
        each.update(rollouts, advantages)
    expected = centering_gradient(step, rollouts, advantages)
    added = step.gradients[0] - plain.gradients[0]
    assert added @ expected / (expected @ expected) == pytest.approx(1, abs=0.03)
    # What is left is the bf16 rounding of the two whole gradients, which are far larger than their difference.
    assert (added - expected).norm() < 0.01 * plain.gradients[0].norm() < 0.25 * expected.norm()


def test_a_later_update_centers_the_samplers_gap_and_not_the_policys_move(tiny_model):
    """A bf16 sampler is exact, but a learner that is told to be bf16 does not know so."""
    settings = CENTERED | {"scheme": "bf16", "learner": "bf16", "lr": 4e-4, "objective": "cispo", "updates_per_step": 2}
    step, plain = Bench(tiny_model(), **settings), Bench(tiny_model(), **settings | {"correction": "none"})
    rollouts = sampled(step)
    for each in (step, plain):
        each.update(rollouts * 2, [1.0] * 8)
    assert (step.gradients[1] - step.gradients[0]).norm() > 0.2 * step.gradients[0].norm()
    assert_same_gradient(step.gradients[1], plain.gradients[1])


def test_a_later_update_is_centered_like_the_first(tiny_model):
    step = Bench(tiny_model(), **MISMATCHED, lr=0, updates_per_step=2)
    step.update(sampled(step) * 2, [1.0, -1, 2, 1] * 2)
    assert torch.equal(*step.gradients)


def test_it_changes_no_bit_of_an_aligned_learner(tiny_model):
    steps = [Bench(tiny_model(), **CENTERED | own, lr=1e-3, updates_per_step=2) for own in ({}, {"correction": "none"})]
    for step in steps:
        step.update(sampled(step))
    assert torch.equal(*(step.weights() for step in steps))
    assert sampled(steps[1])[0].top is None


def test_a_run_is_centered_from_its_first_step(tiny_model, tmp_path):
    [centered], [plain] = (
        train(tiny_model(), tmp_path / name, **MISMATCHED | {"correction": name}, steps=1, advantage="raw").metrics
        for name in ("score-centering", "none")
    )
    assert centered["mismatch/kl"] == plain["mismatch/kl"] > 0
    assert centered["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-3)


def test_what_cannot_be_centered_is_refused_by_name(tiny_model):
    step = Bench(tiny_model(), **MISMATCHED)
    [rollout, *_] = sampled(step)
    shortened = replace(rollout, token_ids=rollout.token_ids[:2], logprobs=rollout.logprobs[:2], mask=[])
    for bad in (replace(rollout, top=None), shortened):
        with pytest.raises(QarlError, match=r"rollout 1 lacks .* score centering"):
            step.learner.forward_backward([rollout, bad], [1.0, 1.0])
    for settings in ({"sampler": "vllm", "vllm_url": "http://unused.invalid"}, {"objective": "tbpo"}):
        with pytest.raises(QarlError, match="--correction score-centering"):
            TrainSettings.parse(MISMATCHED | settings | {"model": "none", "data": "none"})
