"""A learner on a tiny model, rollouts of chosen lengths, and the gradient that each update was given."""

import math
from dataclasses import replace

import torch
from tiny import END, random_ids

import qarl
from qarl.model.packing import response_logprobs
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.records import Rollout
from qarl.training.metrics import update_metrics

TEMPERATURE, LENGTHS, ADVANTAGES = 0.6, (2, 3, 50, 60), (1.0, -0.5, -1.5, 0.7)
NO_BAND = dict.fromkeys(["tbpo_eps_high", "tbpo_delta_low", "tbpo_delta_high"], math.inf)


class Bench:
    def __init__(self, path, updates_per_step=1, **settings):
        self.learner, self.updates_per_step = qarl.Learner(path, **settings), updates_per_step
        self.state = state = self.learner.state
        self.folder, self.masters, self.reference = state.folder, state.masters, state.reference
        self.kernels = self.model.kernels
        self.gradients, step = [], state.optimizer.step
        state.optimizer.step = lambda lr: self.gradients.append(self.gradient()) or step(lr)

    @property
    def model(self):
        return self.state.learner_model()

    def freshly_quantized(self):
        config, plan = self.folder.config, self.model.weights.plan
        weights = Weights.quantize(config, plan, self.kernels, self.masters, calibration=self.state.calibration)
        return Transformer(weights, kv_cache=self.model.kv_cache)

    def rollouts(self, lengths=LENGTHS):
        """Two for each prompt."""
        known = {"version": self.state.version, "temperature": TEMPERATURE, "max_new_tokens": 64}
        rollouts = []
        for i, length in enumerate(lengths):
            token_ids = [*random_ids(length - 1, seed=100 + i), END]
            draft = Rollout(random_ids(5, seed=i // 2), token_ids, None, "", True, **known)
            with torch.no_grad():
                rollouts.append(replace(draft, logprobs=logprobs(self.state.sampler_model(), draft)))
        return rollouts

    def update(self, rollouts, advantages=ADVANTAGES, loss=None):
        """One step of `qarl train`."""
        updates = []
        for part in torch.arange(len(rollouts)).tensor_split(self.updates_per_step):
            chosen = part.tolist()
            metrics = self.learner.forward_backward(
                [rollouts[i] for i in chosen], [advantages[i] for i in chosen], loss
            )
            updates.append(metrics | self.learner.optim_step())
        return update_metrics(updates)

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.masters.parameters.values()])

    def gradient(self):
        return torch.cat([parameter.grad.flatten() for parameter in self.masters.parameters.values()])

    def gradient_of(self, loss):
        loss.backward()
        for name, parameter in self.masters.parameters.items():
            self.state.calibration.apply_factors(name, parameter.grad)
        gradient = self.gradient()
        for parameter in self.masters.parameters.values():
            parameter.grad.zero_()
        return gradient


def logprobs(model, rollout):
    return response_logprobs(model, [rollout], rollout.temperature)[0]


def assert_same_gradient(ours, expected):
    """Gradients pass between kernels in bf16."""
    assert (ours - expected).norm() < 0.02 * expected.norm()
