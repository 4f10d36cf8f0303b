"""How much of a small update reaches the codes, and how far the policy then is from its unquantized weights.

    QARL_DATA=FOLDER python -m experiments.small_updates MODEL

Every weight is moved by the same distance, in a random direction, much as AdamW's first step moves it.
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from experiments.calibration import divergence, make_texts
from qarl.kernels.select import select_kernels
from qarl.model.calibration import Calibration
from qarl.model.config import block_of, layer_name
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_states
from qarl.model.plan import Plan, bf16_plan, make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Rounder, Weights
from qarl.quant.formats import dequantize
from qarl.quant.settings import QuantSettings
from qarl.records import Sequence
from qarl.sample.calibration import find_calibration

DISTANCES = (1e-6, 1e-5, 1e-4, 1e-3)


@dataclass
class Moved:
    folder: ModelFolder
    distance: float

    def update(self, name: str) -> Tensor:
        generator = torch.Generator().manual_seed(list(self.folder.config.shapes).index(name))
        return self.distance * (2.0 * torch.randint(2, self.folder.config.shapes[name], generator=generator) - 1)

    def value(self, name: str) -> Tensor:
        return self.folder.value(name) + self.update(name)


def share_arrived(moved: Moved, plan: Plan, calibration: Calibration) -> float:
    """How far the codes' values move along the update, over the update's length. Every third layer is measured."""
    config, kernels = moved.folder.config, select_kernels("cpu")
    before, after = (Rounder(config, kernels, source, calibration) for source in (moved.folder, moved))
    layers = [layer_name(index) for index in range(0, len(config.layers), 3)]
    arrived = total = 0.0
    for projection in config.projections:
        if block_of(projection) in layers:
            name, scheme = f"{projection}.weight", plan[projection]
            change = dequantize(after.quantized(name, scheme)) - dequantize(before.quantized(name, scheme))
            factors = torch.ones_like(change)
            calibration.apply_factors(name, factors)
            update = moved.update(name)
            arrived += (change / factors * update).sum().item()
            total += update.square().sum().item()
    return arrived / total


def kl_from_own_weights(moved: Moved, plan: Plan, calibration: Calibration, text: list[Sequence]) -> float:
    config, kernels = moved.folder.config, select_kernels("cpu")
    unquantized = Transformer(Weights.quantize(config, bf16_plan(config), kernels, moved, calibration=Calibration()))
    reference = (unquantized.logits(response_states(unquantized, text)) / unquantized.divisor(1.0)).log_softmax(1)
    policy = Transformer(Weights.quantize(config, plan, kernels, moved, calibration=calibration))
    return divergence(policy, text, reference)


@torch.no_grad()
def main() -> None:
    folder = ModelFolder(sys.argv[1])
    text = make_texts(folder)["GSM8K"]
    print(f"| scheme | calibration | {' | '.join(map(str, DISTANCES))} | KL after {DISTANCES[-1]} |")
    print("|---" * (len(DISTANCES) + 3) + "|")
    for scheme in ("w8a8", "w4a16"):
        for choice in ("none", "auto"):
            settings = QuantSettings.parse({"scheme": scheme, "calibration": choice})
            plan = make_plan(folder.config, settings)
            calibration = find_calibration(folder, settings, select_kernels("cpu"))
            shares = [f"{share_arrived(Moved(folder, each), plan, calibration):.0%}" for each in DISTANCES]
            kl = kl_from_own_weights(Moved(folder, DISTANCES[-1]), plan, calibration, text)
            print(f"| {scheme} | {choice} | {' | '.join(shares)} | {kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
