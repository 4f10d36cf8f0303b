"""Stopping a run whose weights are ruined, before they are evaluated or saved."""

import math

from qarl.learn.learner import Learner
from qarl.sample.generate import in_order
from qarl.sample.sampling import Sampling
from qarl.training.advice import divergence

# The entropy of a uniform guess is the log of the vocabulary's size. This near to it, the logits hold nothing.
_AT_CHANCE = 1e-3


class CollapseCheck:
    """Samples one token after each step, and looks at its distribution."""

    def __init__(self, learner: Learner, prompt: list[int]) -> None:
        self._learner = learner
        self._prompt = prompt[-1:]
        self._chance = math.log(learner.state.folder.config.vocab_size)
        # A model that starts from zeros is at chance without having collapsed.
        self._began_at_chance = self._is_at_chance(self._probe()[1])

    def check(self, step: int) -> None:
        logprob, entropy = self._probe()
        ranks = self._learner.state.ranks
        if ranks.any(not math.isfinite(logprob)):
            raise divergence(step, "the model's log-probs are not finite")
        if ranks.any(self._is_at_chance(entropy) and not self._began_at_chance):
            raise divergence(step, "the policy has collapsed, and every token is now as likely as any other")

    def _probe(self) -> tuple[float, float]:
        stream = self._learner.policy.stream([self._prompt], Sampling.parse({"max_new_tokens": 1}))
        [rollout] = in_order(stream)
        return float(rollout.logprobs[0]), rollout.entropy

    def _is_at_chance(self, entropy: float) -> bool:
        return entropy > self._chance - _AT_CHANCE
