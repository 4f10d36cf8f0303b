"""One update of the fp32 masters: measure the gradient, clip it, apply AdamW or Muon, and clear it.

An update is bound by memory traffic, so clipping is folded into the update and nothing model-sized is allocated.
"""

import math
from collections.abc import Mapping, Set
from typing import cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from qarl.distributed.ranks import ALONE, Ranks
from qarl.learn.muon import muon_update
from qarl.learn.optimizer_settings import OptimizerSettings

BETAS = (0.9, 0.999)
EPS = 1e-8


class Optimizer:
    """Updates this rank's rows of the parameters from their `.grad`, which it never replaces.

    `matrices` names those that Muon takes, if the settings ask for it. `muon_dtype` is the type of Muon's matrix
    products: by default fp32 on a CPU, where bf16 is often emulated, and bf16 elsewhere.
    """

    def __init__(
        self,
        named_parameters: Mapping[str, Tensor],
        matrices: Set[str],
        settings: OptimizerSettings,
        muon_dtype: torch.dtype | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._settings, self._ranks = settings, ranks
        self._parameters = dict(named_parameters)
        self._device = next(iter(named_parameters.values())).device
        self._muon_dtype = muon_dtype or (torch.float32 if self._device.type == "cpu" else torch.bfloat16)
        self._muon: list[str] = []
        self._adamw: dict[float, list[str]] = {}  # by weight decay
        self._state: dict[str, Tensor] = {}
        for name, parameter in named_parameters.items():
            if settings.optimizer == "muon" and name in matrices:
                self._muon.append(name)
                self._state[f"{name}.momentum"] = torch.zeros_like(parameter, dtype=torch.bfloat16)
            else:
                weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
                self._adamw.setdefault(weight_decay, []).append(name)
                self._state[f"{name}.exp_avg"] = torch.zeros_like(parameter)
                self._state[f"{name}.exp_avg_sq"] = torch.zeros_like(parameter)
                self._state[f"{name}.updates"] = torch.zeros((), dtype=torch.float32, device=self._device)

    def state_tensors(self) -> dict[str, Tensor]:
        """All the state, as live tensors: save them, or copy a checkpoint into them to resume in every bit."""
        return dict(self._state)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Update the parameters, and zero the gradients.

        Returns the gradient's norm before clipping. If that is not finite, the update was skipped.
        """
        grads = self._grads(list(self._parameters))
        norm = math.hypot(*self._ranks.gather(_total_norm(grads)))
        if math.isfinite(norm):
            # Clipping divides the gradient by this.
            excess = max(norm / self._settings.max_grad_norm, 1.0)
            for weight_decay, names in self._adamw.items():
                self._step_adamw(names, lr, weight_decay, excess)
            if self._muon:
                self._step_muon(lr, excess)
        self.zero_grad()
        return norm

    def zero_grad(self) -> None:
        torch._foreach_zero_(self._grads(list(self._parameters)))

    def _step_muon(self, lr: float, excess: float) -> None:
        muon_update(
            [self._parameters[name] for name in self._muon],
            self._grads(self._muon),
            self._states(self._muon, "momentum"),
            lr=lr,
            weight_decay=self._settings.weight_decay,
            grad_multiplier=1 / excess,
            dtype=self._muon_dtype,
            ranks=self._ranks,
        )

    def _step_adamw(self, names: list[str], lr: float, weight_decay: float, excess: float) -> None:
        adamw(
            [self._parameters[name] for name in names],
            self._grads(names),
            self._states(names, "exp_avg"),
            self._states(names, "exp_avg_sq"),
            [],
            self._states(names, "updates"),
            fused=True,
            # The kernel writes scaled gradients back, so a scale of 1 would cost a pass for nothing.
            grad_scale=torch.tensor(excess, dtype=torch.float32, device=self._device) if excess > 1 else None,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=EPS,
            maximize=False,
        )

    def _grads(self, names: list[str]) -> list[Tensor]:
        return [cast(Tensor, self._parameters[name].grad) for name in names]

    def _states(self, names: list[str], kind: str) -> list[Tensor]:
        return [self._state[f"{name}.{kind}"] for name in names]


def _total_norm(grads: list[Tensor]) -> float:
    # Row by row: on a CPU, torch's fp32 norm of a whole embedding table comes out 0.2% low.
    squares = [torch.linalg.vector_norm(grad, dim=-1).square().sum() for grad in grads]
    return torch.stack(squares).sum().sqrt().item()
