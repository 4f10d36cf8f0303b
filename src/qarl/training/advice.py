"""Warnings about a run that is not learning, each given once."""

import logging
from collections import deque
from statistics import fmean
from typing import Any

from qarl.errors import QarlError

logger = logging.getLogger(__name__)

_STEPS = 5


class Adviser:
    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=_STEPS)
        self._given: set[str] = set()
        self._steps_all_skipped = 0

    def watch(self, metrics: dict[str, Any]) -> None:
        self._watch_gradients(metrics)
        self._recent.append(metrics)
        if len(self._recent) < _STEPS:
            return
        if self._mean("groups/informative") == 0:
            self._warn(
                f"for {_STEPS} steps every response to a prompt has had the same reward, so there is nothing to learn "
                f"from. {self._remedy()}"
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

    def _remedy(self) -> str:
        if self._mean("response/truncated") > 0.9:
            return "Nearly every response is cut off: raise --max-new-tokens, and read rollouts/ to check the reward."
        return (
            "Read rollouts/ to check the reward. If all are wrong, try easier problems, a larger model or more "
            "--samples-per-prompt; if all are right, harder problems."
        )

    def _mean(self, name: str) -> float:
        return fmean(metrics[name] or 0 for metrics in self._recent)

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message)


def divergence(step: int, sign: str) -> QarlError:
    return QarlError(f"the run has diverged at step {step}: {sign}. Start again with a lower --lr, in a new --out.")
