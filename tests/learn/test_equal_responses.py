"""Equal responses are run once, and that changes no metric and no gradient."""

from dataclasses import replace

import pytest
import torch
from learn.bench import NO_BAND, Bench, assert_same_gradient

from qarl.learn import passes

# Which of four responses each rollout is. Two of the prompts' groups interleave.
COPIES = [0, 1, 0, 0, 2, 3, 2, 1]


def coupled_loss(logprobs, old_logprobs, rollout_logprobs, advantages, mask):
    weights = torch.arange(1, len(logprobs) + 1)[:, None]
    return (weights * advantages * logprobs * mask).sum(1).logsumexp(0)


@pytest.fixture
def responses_run(monkeypatch):
    counts, forward = [], passes.response_logprobs

    def counted(model, batch, *rest):
        counts.append(len(batch))
        return forward(model, batch, *rest)

    monkeypatch.setattr(passes, "response_logprobs", counted)
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "tbpo", "micro_batch_tokens": 12},
        {"objective": "grpo", "kl_coef": 0.2},
        {"objective": "tbpo", "learner": "bf16", **NO_BAND},
        {"objective": coupled_loss},
    ],
)
def test_running_equal_responses_once_changes_nothing(tiny_model, responses_run, settings):
    """The second call comes after an update, so its ratios are not 1, and copies are clipped by their own signs."""
    auto, plain = (Bench(tiny_model(), backward=name, lr=1e-3, **settings) for name in ("auto", "float"))
    distinct = auto.rollouts((3, 5, 4, 6))
    rollouts = [distinct[index] for index in COPIES]
    rollouts[3] = replace(rollouts[3], mask=[True, False, True])
    generator = torch.Generator().manual_seed(0)
    advantages = [torch.randn(len(each.token_ids), generator=generator) for each in rollouts]

    for _ in range(2):
        results = []
        for bench in (auto, plain):
            responses_run.clear()
            metrics = bench.learner.forward_backward(rollouts, advantages)
            results.append((metrics, bench.gradient(), sum(responses_run)))
        (metrics, gradient, count), (expected_metrics, expected_gradient, plain_count) = results
        assert metrics == expected_metrics
        assert_same_gradient(gradient, expected_gradient)
        assert count < plain_count
        # Give both the same update, so that their weights stay equal.
        for name, parameter in plain.masters.parameters.items():
            parameter.grad.copy_(auto.masters.parameters[name].grad)
        auto.learner.optim_step()
        plain.learner.optim_step()


def test_the_mismatch_is_measured_for_every_copy(tiny_model, responses_run):
    bench = Bench(tiny_model())
    [rollout] = bench.rollouts([4])
    shifted = replace(rollout, logprobs=rollout.logprobs - 0.25)
    metrics = bench.learner.forward_backward([rollout, shifted], [1.0, 1.0])
    assert metrics["mismatch/max_abs"] == pytest.approx(0.25, abs=1e-5)
    assert (responses_run, metrics["responses/trained"], metrics["tokens/trained"]) == ([1], 2, 8)


def test_the_same_tokens_after_another_prompt_or_at_another_temperature_are_run_apart(tiny_model, responses_run):
    bench = Bench(tiny_model())
    [rollout] = bench.rollouts([4])
    others = [replace(rollout, prompt_ids=rollout.prompt_ids[1:]), replace(rollout, temperature=1.0)]
    bench.learner.forward_backward([rollout, *others], [1.0, 1.0, 1.0])
    assert sum(responses_run) == 3
