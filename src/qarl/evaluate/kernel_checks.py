"""The checks of `qarl doctor`, on a small random model that is made in memory."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.protocol import Kernels
from qarl.kernels.reference import ReferenceKernels
from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig
from qarl.model.packing import response_logprobs
from qarl.model.plan import Plan, make_plan
from qarl.model.specs import AttentionSpec, LayerSpec, MlpSpec, MoeSpec, RopeSpec
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant import formats as quant
from qarl.quant.formats import FP8, SCHEMES, Scheme
from qarl.quant.settings import QuantSettings
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

_ATTENTION = AttentionSpec(
    AttentionHeads(num_heads=2, num_kv_heads=1, head_dim=64, scale=0.125),
    RopeSpec(head_dim=64, max_positions=128, rope_theta=1e4),
    output_bias=True,
    qk_norm=True,
)
_CONFIG = ModelConfig(
    model_type="random",
    vocab_size=331,
    hidden_size=128,
    max_positions=128,
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
    layers=(
        LayerSpec(_ATTENTION, MlpSpec(intermediate_size=256)),
        LayerSpec(_ATTENTION, MoeSpec(intermediate_size=128, num_experts=4, top_k=2, renormalize=True)),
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
        random = torch.Generator().manual_seed(0)
        noise = {name: torch.randn(shape, generator=random) for name, shape in _CONFIG.shapes.items()}
        self._values = {name: each * 0.06 + name.endswith("norm.weight") for name, each in noise.items()}

    def value(self, name: str) -> Tensor:
        return self._values[name]


def check_scheme(device: str, name: str) -> Check:
    try:
        kernels = select_kernels(device, [SCHEMES[name]])
    except QarlError as refusal:
        return Check("unsupported", str(refusal))
    plan = make_plan(_CONFIG, QuantSettings.parse({"scheme": name}))
    scheme = plan[next(iter(_CONFIG.projections))]
    try:
        gemm_error = _gemm_error(kernels, scheme)
        mismatch, model_error = _model_gaps(kernels, plan)
    except Exception as error:  # Whatever a compiler or a driver raises belongs in the report.
        return Check("failed", f"{type(error).__name__}: {error}")
    passed = {
        "the learner differs from the sampler": mismatch == 0,
        "the GEMM is inaccurate": gemm_error <= (_FP8_GEMM_TOLERANCE if scheme.weights is FP8 else _GEMM_TOLERANCE),
        "the model is inaccurate": model_error <= _MODEL_TOLERANCE,
    }
    reason = "; ".join(fault for fault, absent in passed.items() if not absent) or None
    figures = (figure if math.isfinite(figure) else None for figure in (mismatch, gemm_error, model_error))
    return Check("failed" if reason else "ok", reason, *figures)


def _gemm_error(kernels: Kernels, scheme: Scheme) -> float:
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(70, 1536, generator=random).bfloat16(), torch.randn(150, 1536, generator=random)
    packed = kernels.pack(kernels.quantize(weight.to(kernels.device), scheme))
    ours = kernels.gemm(x.to(kernels.device), packed, dtype=torch.float32).cpu()
    a, b = (quant.dequantize(quant.quantize(*each)).double() for each in ((x, scheme.inputs), (weight, scheme)))
    return ((ours - a @ b.T).abs() / (a.abs() @ b.abs().T)).max().item()


@torch.no_grad()
def _model_gaps(kernels: Kernels, plan: Plan) -> tuple[float, float]:
    model, reference = (
        Transformer(Weights.quantize(_CONFIG, plan, each, _RandomWeights())) for each in (kernels, ReferenceKernels())
    )
    rollouts = generate(model, None, EngineSettings.parse({"prefill_tokens": 40}), _PROMPTS, _SAMPLING)
    sampled = torch.cat([rollout.logprobs for rollout in rollouts])
    learned, expected = (
        torch.cat(response_logprobs(each, rollouts, _SAMPLING.temperature)) for each in (model, reference)
    )
    return (learned - sampled).abs().max().item(), (learned - expected).abs().median().item()
