"""The checks of `qarl doctor`, on a small random model that is made in memory."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.kernels.delta import DeltaHeads
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.protocol import Kernels
from qarl.kernels.reference import ReferenceKernels
from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig
from qarl.model.packing import response_logprobs
from qarl.model.plan import Plan, make_plan
from qarl.model.rope import RopeSpec
from qarl.model.specs import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec, MoeSpec
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant import formats as quant
from qarl.quant.formats import FP8, SCHEMES, Scheme
from qarl.quant.settings import CacheName, QuantSettings
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

_ATTENTION = AttentionSpec(
    AttentionHeads(num_heads=2, num_kv_heads=1, head_dim=64, scale=0.125),
    RopeSpec(rotary_dim=64, max_positions=128, rope_theta=1e4),
    output_bias=True,
    qk_norm=True,
)
_WINDOWED = AttentionSpec(
    replace(_ATTENTION.heads, window=24, rotary_dim=32), replace(_ATTENTION.rope, rotary_dim=32), output_gate=True
)
_DELTA_NET = DeltaNetSpec(DeltaHeads(num_key_heads=1, num_value_heads=2, key_dim=64, value_dim=64, conv_size=4))
_CONFIG = ModelConfig(
    model_type="random",
    vocab_size=331,
    hidden_size=128,
    max_positions=128,
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
    layers=(
        LayerSpec(_ATTENTION, MlpSpec(intermediate_size=256)),
        LayerSpec(_DELTA_NET, MlpSpec(intermediate_size=128, activation="gelu_tanh")),
        LayerSpec(_WINDOWED, MoeSpec(intermediate_size=128, num_experts=4, top_k=2, renormalize=True)),
    ),
)
# The long prompt's responses cross into a new block of keys.
_PROMPTS = [list(range(61)), [300, 7, 19]]
_SAMPLING = Sampling.parse({"samples": 3, "max_new_tokens": 6, "temperature": 0.8})

_GEMM_TOLERANCE = 1e-5
# FP8 tensor cores add with fewer bits than fp32 has.
_FP8_GEMM_TOLERANCE = 1e-3
# A last bit can flip an activation's code, so two correct backends differ by some of the scheme's own error.
_MODEL_TOLERANCE = 0.1


@dataclass(frozen=True)
class Check:
    status: Literal["ok", "failed", "unsupported"]
    reason: str | None = None
    mismatch: float | None = None
    """The largest gap between the sampler's log-probs and the learner's. It must be 0."""
    gemm_error: float | None = None
    """The largest error against float64, over the sum of the terms' sizes."""
    model_error: float | None = None
    """The median gap between the log-probs and those of the reference kernels."""


class _RandomWeights:
    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self._values = {}
        for name, shape in _CONFIG.shapes.items():
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            self._values[name] = torch.randn(shape, generator=generator) * 0.06 + mean

    def value(self, name: str) -> Tensor:
        return self._values[name]


def check_scheme(device: str, name: str, kv_cache: CacheName = "bf16") -> Check:
    try:
        kernels = select_kernels(device, [SCHEMES[name]])
    except QarlError as refusal:
        return Check("unsupported", str(refusal))
    plan = make_plan(_CONFIG, QuantSettings.parse({"scheme": name}))
    scheme = plan[next(iter(_CONFIG.projections))]
    try:
        gemm_error = _gemm_error(kernels, scheme)
        mismatch, model_error = _model_gaps(kernels, plan, kv_cache)
    except Exception as error:  # Whatever a compiler or a driver raises belongs in the report.
        return Check("failed", f"{type(error).__name__}: {error}")

    # Each test is written so that a NaN fails it.
    faults = []
    if mismatch != 0:
        faults.append("the learner differs from the sampler")
    if not gemm_error <= (_FP8_GEMM_TOLERANCE if scheme.weights is FP8 else _GEMM_TOLERANCE):
        faults.append("the GEMM is inaccurate")
    if not model_error <= _MODEL_TOLERANCE:
        faults.append("the model is inaccurate")
    return Check(
        status="failed" if faults else "ok",
        reason="; ".join(faults) or None,
        mismatch=_finite_or_none(mismatch),
        gemm_error=_finite_or_none(gemm_error),
        model_error=_finite_or_none(model_error),
    )


def _finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None


def _gemm_error(kernels: Kernels, scheme: Scheme) -> float:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70, 1536, generator=generator).bfloat16()
    weight = torch.randn(150, 1536, generator=generator)
    packed = kernels.pack(kernels.quantize(weight.to(kernels.device), scheme))
    result = kernels.gemm(x.to(kernels.device), packed, dtype=torch.float32).cpu()

    rounded_x = quant.dequantize(quant.quantize(x, scheme.inputs)).double()
    rounded_weight = quant.dequantize(quant.quantize(weight, scheme)).double()
    exact = rounded_x @ rounded_weight.T
    size_of_terms = rounded_x.abs() @ rounded_weight.abs().T
    return ((result - exact).abs() / size_of_terms).max().item()


@torch.no_grad()
def _model_gaps(kernels: Kernels, plan: Plan, kv_cache: CacheName) -> tuple[float, float]:
    """`Check.mismatch` and `Check.model_error`."""
    source = _RandomWeights()
    model = Transformer(Weights.quantize(_CONFIG, plan, kernels, source), kv_cache=kv_cache)
    reference = Transformer(Weights.quantize(_CONFIG, plan, ReferenceKernels(), source), kv_cache=kv_cache)
    rollouts = generate(model, None, EngineSettings.parse({"prefill_tokens": 40}), _PROMPTS, _SAMPLING)

    sampled = torch.cat([rollout.logprobs for rollout in rollouts])
    learned = torch.cat(response_logprobs(model, rollouts, _SAMPLING.temperature))
    expected = torch.cat(response_logprobs(reference, rollouts, _SAMPLING.temperature))
    return (learned - sampled).abs().max().item(), (learned - expected).abs().median().item()
