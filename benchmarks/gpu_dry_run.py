"""The Triton backend at real models' shapes, on tensors that hold no values. Kernels are compiled, and not run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from qarl.kernels.cuda.backend import TritonKernels
from qarl.kernels.heads import AttentionHeads
from qarl.model.config import ModelConfig
from qarl.model.masters import Adapters, Masters
from qarl.model.plan import make_plan
from qarl.model.rope import RopeSpec
from qarl.model.specs import AttentionSpec, LayerSpec, MlpSpec, MoeSpec
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import CacheName, QuantSettings


def one_layer(hidden_size: int, num_kv_heads: int, mlp: MlpSpec | MoeSpec) -> ModelConfig:
    """The other layers of a model have the same shapes."""
    heads = AttentionHeads(32, num_kv_heads, 128, 128**-0.5)
    attention = AttentionSpec(heads, RopeSpec(128, 64, 1e6), qk_norm=True)
    return ModelConfig("qwen3", 151936, hidden_size, 64, 1e-6, False, (LayerSpec(attention, mlp),))


QWEN3_8B = one_layer(4096, 8, MlpSpec(12288))
QWEN3_30B_A3B = one_layer(2048, 4, MoeSpec(768, num_experts=128, top_k=8, renormalize=True))
MODELS = {"Qwen3-8B": QWEN3_8B, "Qwen3-30B-A3B": QWEN3_30B_A3B}
NUM_LAYERS = {"Qwen3-8B": 36, "Qwen3-30B-A3B": 48}
KERNELS = TritonKernels(torch.device("meta"))


def build(
    config: ModelConfig, scheme: str, lora_rank: int = 0, kv_cache: CacheName = "bf16"
) -> tuple[Transformer, Masters | Adapters]:
    source = SimpleNamespace(config=config, value=lambda name: torch.empty(config.shapes[name], device="meta"))
    masters = Adapters(source, KERNELS, lora_rank, 0) if lora_rank else Masters(source, KERNELS)
    plan = make_plan(config, QuantSettings(scheme=scheme))
    weights = Weights.quantize(config, plan, KERNELS, masters)
    return Transformer(weights, masters, kv_cache), masters


@contextmanager
def pretending(capability: int, launch: Callable[..., None]) -> Iterator[None]:
    """Triton takes the card to be of this capability, and calls `launch` in place of each launch."""
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: None,
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(triton.JITFunction, "run", launch),
    ):
        yield


@contextmanager
def compiling(capability: int) -> Iterator[list[CompiledKernel]]:
    """Each launch compiles for this card, as it would there. Gives the list of binaries, one for each launch."""
    binaries, run = [], triton.JITFunction.run

    def compile_only(kernel: triton.JITFunction, *arguments: Any, warmup: bool, **constants: Any) -> None:
        binaries.append(run(kernel, *arguments, warmup=True, **constants))

    with pretending(capability, compile_only):
        yield binaries


@contextmanager
def skipping_launches() -> Iterator[None]:
    """Launches do nothing, but refuse a tensor that is not on the device."""

    def check(kernel: triton.JITFunction, *arguments: Any, **constants: Any) -> None:
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor)), kernel

    with pretending(90, check):
        yield
