"""How near to its weights' own error `w8a8` would come with options that the kernels do not have.

    QARL_DATA=FOLDER python -m experiments.activation_options MODEL

Rounding is simulated in transformers, for a dense model, on the plain GSM8K text of experiments/calibration.py.

Where smoothing gives a KL of 0.0060, a scale for each 64 activations gave 0.0035, and a Hadamard rotation 0.0014. qarl
has neither: each needs new kernels for every backend, and exports would lose their standard formats.
"""

import sys
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from experiments.calibration import make_texts, response_logprobs
from qarl.kernels.select import select_kernels
from qarl.model.calibration import UNCALIBRATED, Calibration
from qarl.model.folder import ModelFolder
from qarl.quant.settings import QuantSettings
from qarl.sample.calibration import find_calibration

BLOCK = 64


def rounded(x: Tensor, group: int | None = None) -> Tensor:
    groups = x.unflatten(-1, (-1, group or x.shape[-1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)


def rotated(x: Tensor) -> Tensor:
    """A Hadamard rotation of each block of channels. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    return (x.unflatten(-1, (-1, BLOCK)) @ matrix).flatten(-2)


def rounded_after_rotation(x: Tensor) -> Tensor:
    return rotated(rounded(rotated(x)))


# How weights are rounded, and how activations are.
OPTIONS = {
    "weights alone": (rounded, torch.clone),
    "a scale for each token": (rounded, rounded),
    f"a scale for each {BLOCK} activations": (rounded, partial(rounded, group=BLOCK)),
    f"rotation of {BLOCK} channels": (rounded_after_rotation, rounded_after_rotation),
}


def simulated(folder: ModelFolder, calibration: Calibration, option: str) -> torch.nn.Module:
    round_weight, round_input = OPTIONS[option]
    model = AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    for name, weight in model.named_parameters():
        calibration.apply_factors(name, weight)
    for name in folder.config.projections:
        layer = model.get_submodule(name)
        layer.weight.copy_(round_weight(layer.weight))
        layer.register_forward_pre_hook(lambda _, inputs: round_input(inputs[0]))
    return model


@torch.no_grad()
def main() -> None:
    folder = ModelFolder(sys.argv[1])
    text = make_texts(folder)["GSM8K"]
    reference = response_logprobs(AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32), text)
    smoothing = find_calibration(folder, QuantSettings.parse({"calibration": "auto"}), select_kernels("cpu"))
    print("| option | KL | KL after smoothing |\n|---|---|---|")
    for option in OPTIONS:
        divergences = []
        for calibration in (UNCALIBRATED, smoothing):
            logprobs = response_logprobs(simulated(folder, calibration, option), text)
            divergences.append((reference.exp() * (reference - logprobs)).sum(1).mean())
        print(f"| {option} | {divergences[0]:.4f} | {divergences[1]:.4f} |", flush=True)


if __name__ == "__main__":
    main()
