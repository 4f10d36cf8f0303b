"""The Triton backend at real models' shapes, on tensors that hold no values. Kernels are compiled, and not run."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from qarl.kernels.cuda.backend import TritonKernels
from qarl.model.config import Experts, ModelConfig
from qarl.model.masters import Adapters, Masters
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.records import Heads

# One layer of each, since the rest have the same shapes.
QWEN3_8B = ModelConfig(
    family="qwen3",
    vocabulary=151936,
    width=4096,
    mlp_width=12288,
    layers=1,
    heads=Heads(32, 8, 128, 128**-0.5),
    eps=1e-6,
    positions=64,
    rope={"rope_theta": 1e6},
    tied=False,
    biased=frozenset(),
    qk_norm=True,
    experts=None,
    embedding_multiplier=1.0,
    residual_multiplier=1.0,
    logits_divisor=1.0,
)
QWEN3_30B_A3B = replace(
    QWEN3_8B,
    family="qwen3_moe",
    width=2048,
    heads=Heads(32, 4, 128, 128**-0.5),
    experts=Experts(count=128, top_k=8, width=768, renormalize=True, layers=frozenset({0})),
)
MODELS = {"Qwen3-8B": QWEN3_8B, "Qwen3-30B-A3B": QWEN3_30B_A3B}
KERNELS = TritonKernels(torch.device("meta"))


def build(config, scheme, lora_rank=0):
    source = SimpleNamespace(config=config, value=lambda name: torch.empty(config.shapes[name], device="meta"))
    masters = Adapters(source, KERNELS, lora_rank, 0) if lora_rank else Masters(source, KERNELS)
    return Transformer(
        Weights.quantize(config, make_plan(config, QuantSettings(scheme=scheme)), KERNELS, masters), masters
    ), masters


@contextmanager
def compiling(capability):
    """Each launch compiles for this card, as it would there. Gives the list of binaries, one for each launch."""
    binaries, run = [], triton.JITFunction.run
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: None,
    )

    def compile_only(kernel, *arguments, warmup, **constants):
        binaries.append(run(kernel, *arguments, warmup=True, **constants))

    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield binaries


@contextmanager
def skipping_launches():
    """Launches do nothing, but refuse a tensor that is not on the device."""

    def check(kernel, *arguments, **constants):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor)), kernel

    with mock.patch.object(triton.JITFunction, "run", check):
        yield
