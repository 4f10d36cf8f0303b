"""Warnings about a run that is not learning, each given once."""

import logging
from collections import deque
from statistics import fmean
from typing import Any

from qarl.errors import StepFailed

logger = logging.getLogger(__name__)

_STEPS = 5
# Changes of the mean entropy within `_STEPS` steps that learning does not bring.
_ENTROPY_RISE_NATS = 3.0
_ENTROPY_FALL_FACTOR = 1000.0


class Adviser:
    def __init__(self, compares_responses: bool = True) -> None:
        """Without `compares_responses`, equal rewards may still teach."""
        self._compares_responses = compares_responses
        self._recent: deque[dict[str, Any]] = deque(maxlen=_STEPS)
        self._given: set[str] = set()
        self._steps_all_skipped = 0
        self._has_collapsed = False

    def watch(self, metrics: dict[str, Any]) -> None:
        self._watch_gradients(metrics)
        self._watch_entropy(metrics)
        self._recent.append(metrics)
        if len(self._recent) < _STEPS:
            return
        if self._compares_responses and "groups/informative" in metrics and self._mean("groups/informative") == 0:
            self._warn(
                f"for {_STEPS} steps every response to a prompt has had the same reward, so there is nothing to learn "
                f"from. {self._remedy()}"
            )
        if all(row["updates/applied"] for row in self._recent) and self._mean("weights/flipped") == 0:
            self._warn(
                f"for {_STEPS} steps no update has changed any weight of the sampler, so the policy is not learning. "
                "Raise --lr, or use --calibration auto, with which small updates arrive too."
            )
        if self._mean("band/dropped_later") > 0.5:
            self._warn(
                "the trust band drops most responses after a step's first update, so their sampling is wasted. With "
                "TBPO, widen it: raise --tbpo-eps-high, --tbpo-delta-low and --tbpo-delta-high. Or lower "
                "--updates-per-step."
            )

    def _watch_gradients(self, metrics: dict[str, Any]) -> None:
        if metrics["updates/applied"]:
            self._steps_all_skipped = 0
        elif metrics["updates/skipped"]:
            self._steps_all_skipped += 1
        if self._steps_all_skipped == _STEPS:
            raise divergence(metrics["step"], f"no gradient has been finite for {_STEPS} steps")
        if metrics["updates/skipped"]:
            self._warn("an update was skipped, since its gradient was not finite. If that goes on, lower --lr.")

    def _watch_entropy(self, metrics: dict[str, Any]) -> None:
        entropy = metrics.get("entropy")
        earlier = [row["entropy"] for row in self._recent if row.get("entropy") is not None]
        if entropy is None or not earlier or self._has_collapsed:
            return
        if entropy > max(earlier) + _ENTROPY_RISE_NATS:
            change = f"rose from {max(earlier):.3g} to {entropy:.3g} nats, so its responses are mostly noise"
        elif entropy * _ENTROPY_FALL_FACTOR < min(earlier) and min(earlier) > 0.05:
            change = f"fell from {min(earlier):.3g} to {entropy:.3g} nats, so it no longer explores"
        else:
            return
        self._has_collapsed = True
        self._warn(
            f"the policy has collapsed at step {metrics['step']}: its entropy {change}. "
            "Start again with a lower --lr, in a new --out."
        )

    def _remedy(self) -> str:
        if self._mean("response/truncated") > 0.9:
            return "Nearly every response is cut off: raise --max-new-tokens, and read rollouts/ to check the reward."
        return (
            "Read rollouts/ to check the reward. If all are wrong, try easier problems, a larger model or more "
            "--samples-per-prompt; if all are right, harder problems."
        )

    def _mean(self, name: str) -> float:
        return fmean(metrics.get(name) or 0 for metrics in self._recent)

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message)


def divergence(step: int, sign: str) -> StepFailed:
    return StepFailed(f"the run has diverged at step {step}: {sign}. Start again with a lower --lr, in a new --out.")
