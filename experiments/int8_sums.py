"""Why a CPU vLLM's w8a8 log-probs differ from ours: python -m experiments.int8_sums

vLLM multiplies int8 codes with oneDNN, and so can torch. This samples with oneDNN's sums, with vLLM's rounding around
them, or with both, and scores the same tokens with our own kernels. It needs an x86-64 CPU, and vLLM does not run,
so its attention and norms are left out.

Without VNNI, oneDNN adds 128 to each activation and clips the sum of each two products to 16 bits. A GPU, or a CPU
with VNNI, has only the rounding; this has not been run on such a CPU. The two gaps do not add up, since a wrong sum
flips later codes as rounding does.
"""

import argparse
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.data.prompts import PromptSettings, encode_prompt
from qarl.integrations.vllm.updater import PROBE_SAMPLING, probe_prompt
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.protocol import PackedWeight
from qarl.learn.mismatch import measure_gap
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_logprobs
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import INT8, quantize
from qarl.quant.settings import QuantSettings
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

# A step of the size that tests/integration/test_vllm.py trains.
PROMPTS_PER_STEP = 2
# The simulated products run in Python, so a step cannot be replayed.
ENGINE = EngineSettings(cuda_graphs=False)
SAMPLING = Sampling(samples=4, max_new_tokens=32)


def exact_sums(inputs: Tensor, codes: Tensor) -> Tensor:
    return (inputs.double() @ codes.double().T).float()


def onednn_sums(inputs: Tensor, codes: Tensor) -> Tensor:
    """oneDNN's matmul of signed 8-bit codes, with every scale 1."""
    packed = torch.ops.onednn.qlinear_prepack(codes, None)
    scales, zero_points = torch.ones(len(codes)), torch.zeros(len(codes), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def onednn_saturates() -> bool:
    """Whether this CPU clips the sum of two products to 16 bits."""
    codes = torch.full((16, 64), 127, dtype=torch.int8)
    return not torch.equal(onednn_sums(codes, codes), exact_sums(codes, codes))


@dataclass(frozen=True)
class Variant:
    onednn: bool
    vllm_rounding: bool
    """Activations' scales stay in fp32, and a product is rounded to bf16 before it is added to the residual."""


VARIANTS = {
    "exact sums, our rounding": Variant(onednn=False, vllm_rounding=False),
    "exact sums, vLLM's rounding": Variant(onednn=False, vllm_rounding=True),
    "oneDNN's sums, our rounding": Variant(onednn=True, vllm_rounding=False),
    "oneDNN's sums, vLLM's rounding": Variant(onednn=True, vllm_rounding=True),
}


class VariantKernels(CpuKernels):
    """Our kernels, but for the int8 products of dense layers. It counts the sums that are wrong."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        self.sums = 0
        self.wrong_sums = 0

    def gemm(
        self,
        x: Tensor,
        weight: PackedWeight,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        multiplier: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        if weight.scheme.weights is not INT8 or offsets is not None:
            return super().gemm(x, weight, offsets, bias, residual, multiplier, dtype)
        if self.variant.vllm_rounding:
            input_scales = x.float().abs().amax(1, keepdim=True) / 127
            inputs = (x.float() / input_scales).round().to(torch.int8)
        else:
            quantized = quantize(x, weight.scheme.inputs)
            inputs, input_scales = quantized.codes, quantized.scales

        unpacked = self.unpack(weight)
        exact = exact_sums(inputs, unpacked.codes)
        sums = onednn_sums(inputs, unpacked.codes) if self.variant.onednn else exact
        self.sums += sums.numel()
        self.wrong_sums += int((sums != exact).sum())

        y = sums * unpacked.scales.T * input_scales
        if bias is not None:
            y = y + bias
        if self.variant.vllm_rounding:
            y = y.bfloat16().float()
        return (y if residual is None else residual + y * multiplier).to(dtype)


def w8a8_model(folder: ModelFolder, kernels: CpuKernels) -> Transformer:
    plan = make_plan(folder.config, QuantSettings(scheme="w8a8"))
    return Transformer(Weights.quantize(folder.config, plan, kernels, folder))


@torch.no_grad()
def measure(folder: ModelFolder, variant: Variant, prompts: list[list[int]]) -> dict[str, float]:
    """The mismatch that a run would log with this sampler: over all tokens, and in its best and worst step."""
    kernels = VariantKernels(variant)
    rollouts = generate(w8a8_model(folder, kernels), folder, ENGINE, prompts, SAMPLING)
    sampled = [rollout.logprobs for rollout in rollouts]
    ours = response_logprobs(w8a8_model(folder, CpuKernels()), rollouts, SAMPLING.temperature)

    per_step = PROMPTS_PER_STEP * SAMPLING.samples
    step_kls = []
    for start in range(0, len(rollouts), per_step):
        step = slice(start, start + per_step)
        step_kls.append(measure_gap(ours[step], sampled[step])["kl"])
    return measure_gap(ours, sampled) | {
        "least_step_kl": min(step_kls),
        "most_step_kl": max(step_kls),
        "wrong_sums": kernels.wrong_sums / kernels.sums,
        "tokens": sum(map(len, sampled)),
    }


@torch.no_grad()
def probe_gaps(folder: ModelFolder, variant: Variant, count: int) -> list[float]:
    """The mean gaps that `count` probes after an update would find, each with random numbers of its own."""
    sampler = w8a8_model(folder, VariantKernels(variant))
    rollouts = generate(sampler, folder, ENGINE, [probe_prompt(folder)] * count, PROBE_SAMPLING)
    sampled = torch.cat([rollout.logprobs for rollout in rollouts])
    ours = torch.cat(response_logprobs(w8a8_model(folder, CpuKernels()), rollouts, PROBE_SAMPLING.temperature))
    return (ours - sampled).abs().view(count, -1).mean(1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.int8_sums", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    folder = ModelFolder(arguments.model)
    questions = [f"What is {n} + {n + 1}?" for n in range(arguments.steps * PROMPTS_PER_STEP)]
    prompts = [encode_prompt(question, folder.tokenizer, PromptSettings()) for question in questions]

    print(f"oneDNN saturates on this CPU: {onednn_saturates()}")
    for name, variant in VARIANTS.items():
        figures = measure(folder, variant, prompts)
        print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
    gaps = probe_gaps(folder, Variant(onednn=True, vllm_rounding=True), arguments.steps)
    print(f"with both, the probe after an update finds mean gaps of {min(gaps):.2f} to {max(gaps):.2f}")


if __name__ == "__main__":
    main()
